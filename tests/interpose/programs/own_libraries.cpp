// Linked into a program, this uses the system's protobuf and zstd before main and after it.
#include <google/protobuf/wrappers.pb.h>
#include <zstd.h>

#include <cstdio>
#include <string>

namespace {

void round_trip(const char* text) {
  google::protobuf::StringValue message;
  message.set_value(text);
  const std::string encoded = message.SerializeAsString();
  char packed[256];
  char unpacked[256];
  const std::size_t packed_size = ZSTD_compress(packed, sizeof packed, encoded.data(), encoded.size(), 3);
  const std::size_t size = ZSTD_decompress(unpacked, sizeof unpacked, packed, packed_size);
  message.Clear();
  if (message.ParseFromArray(unpacked, static_cast<int>(size))) std::puts(message.value().c_str());
}

const struct around_main {
  around_main() { round_trip("before"); }
  ~around_main() { round_trip("after"); }
} instance;

}  // namespace
