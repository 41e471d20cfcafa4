add_library(
  medusa_serialization STATIC
  archive.cpp
  archive_folder.cpp
  archive_writer.cpp
  chunks.cpp
  command_words.cpp
  consistency.cpp
  container.cpp
  evidence.cpp
  evidence_text.cpp
  full_check.cpp
  graph_columns.cpp
  graph_reader.cpp
  graph_writer.cpp
  journal.cpp
  journal_reader.cpp
  milestones.cpp
  origin.cpp
  pending_file.cpp
  secrets.cpp
  start_plan.cpp
  wire.cpp)
target_link_libraries(medusa_serialization PUBLIC medusa_support PRIVATE medusa::protozero medusa::zstd)
