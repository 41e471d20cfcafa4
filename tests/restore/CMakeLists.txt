medusa_add_test(read_ahead_test SOURCES file_identity_test.cpp read_ahead_test.cpp wording_test.cpp
                LIBRARIES medusa_restore medusa_archive_samples)
