add_library(medusa_archive_samples STATIC samples.cpp)
target_link_libraries(medusa_archive_samples PUBLIC medusa_serialization)
target_compile_options(medusa_archive_samples PRIVATE -O0)

find_program(MEDUSA_PROTOC protoc REQUIRED)
configure_file("${PROJECT_SOURCE_DIR}/serialization/schema.proto" "${PROJECT_BINARY_DIR}/share/medusa/schema.proto" COPYONLY)
configure_file(../fixtures/version-1.medusa "${MEDUSA_TEST_DIRECTORY}/version-1.medusa" COPYONLY)

medusa_add_test(
  serialization_test
  SOURCES archive_test.cpp graph_store_test.cpp journal_test.cpp records_test.cpp schema_test.cpp secrets_test.cpp
  LIBRARIES medusa_archive_samples medusa::protozero)
set_source_files_properties(schema_test.cpp PROPERTIES COMPILE_DEFINITIONS MEDUSA_PROTOC="${MEDUSA_PROTOC}")
