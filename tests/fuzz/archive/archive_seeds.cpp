// Writes the sample capture into a folder, as an archive and as loose chunks.
#include <fcntl.h>

#include "support/file.hpp"
#include "support/text.hpp"
#include "tests/fuzz/archive/loose_chunks.hpp"
#include "tests/serialization/samples.hpp"

int main(int count, char** arguments) try {
  using namespace medusa::testing;
  if (count != 2) medusa::fail("usage: archive_seeds FOLDER");
  const std::string folder = arguments[1];
  write_archive(folder + "/sample.medusa");
  loose_chunks loose;
  (void)put_record(loose, put_sample(loose));
  medusa::file(folder + "/sample.chunks", O_WRONLY | O_CREAT | O_TRUNC).write(loose.text());
  return 0;
} catch (const std::exception& problem) {
  medusa::log_line(problem.what());
  return 1;
}
