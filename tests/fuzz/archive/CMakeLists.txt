add_executable(archive_seeds EXCLUDE_FROM_ALL archive_seeds.cpp)
set_target_properties(archive_seeds PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
target_link_libraries(archive_seeds PRIVATE medusa_archive_samples)

medusa_add_fuzzer(
  archive_fuzzer
  SOURCES archive_fuzzer.cpp
  LIBRARIES medusa_archive_samples
  DEPENDS archive_seeds
  SEED_COMMAND "${MEDUSA_TEST_DIRECTORY}/archive_seeds")
