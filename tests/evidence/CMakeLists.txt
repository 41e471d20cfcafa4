medusa_add_test(evidence_test ON_DRIVER SOURCES digests_test.cpp LIBRARIES medusa_evidence medusa::cuda_driver)
