#include "serialization/container.hpp"

#include <dirent.h>
#include <zstd.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "support/text.hpp"

namespace medusa {
namespace {

// Creating a zstd context runs CPUID, which takes tens of microseconds in a virtual machine. So one spare
// context of each kind is kept. A thread that finds the spare in use creates its own.
template <typename Context, Context* (*Create)(), std::size_t (*Free)(Context*)>
class borrowed_context {
 public:
  borrowed_context() : context_(spare_.exchange(nullptr)) {
    if (context_ == nullptr) context_ = Create();
    if (context_ == nullptr) throw std::bad_alloc();
  }
  ~borrowed_context() { Free(spare_.exchange(context_)); }
  borrowed_context(const borrowed_context&) = delete;
  borrowed_context& operator=(const borrowed_context&) = delete;

  [[nodiscard]] Context* get() const { return context_; }

 private:
  static inline constinit std::atomic<Context*> spare_ = nullptr;
  Context* context_;
};

using compressor = borrowed_context<ZSTD_CCtx, ZSTD_createCCtx, ZSTD_freeCCtx>;
using decompressor = borrowed_context<ZSTD_DCtx, ZSTD_createDCtx, ZSTD_freeDCtx>;

}  // namespace

packed_chunk pack(std::string_view bytes, const chunk_id& id) {
  if (bytes.size() > limits::chunk_bytes) {
    fail<damaged_archive>("a chunk of {} passes the limit of {}", size_text(bytes.size()),
                          size_text(limits::chunk_bytes));
  }
  // Below level 1, zstd builds no Huffman table, which is most of the time for a small chunk.
  const int level = bytes.size() <= 8 << 10 ? -1 : 1;
  // Left uninitialised, the pages that the frame does not reach are never touched.
  const std::size_t bound = ZSTD_compressBound(bytes.size());
  const auto room = std::make_unique_for_overwrite<char[]>(bound);
  const std::size_t size =
      ZSTD_compressCCtx(compressor().get(), room.get(), bound, bytes.data(), bytes.size(), level);
  if (ZSTD_isError(size) != 0) fail("ZSTD_compress: {}", ZSTD_getErrorName(size));
  std::string frame(room.get(), size);
  const chunk_row row{id, static_cast<std::uint32_t>(bytes.size()), static_cast<std::uint32_t>(size),
                      checksum_of(frame)};
  return {row, std::move(frame)};
}

void fail_as_damaged(const file& in, std::string_view why) {
  fail<damaged_archive>("{} is damaged: {}", in.path(), why);
}

std::string read_stored(const file& in, std::uint64_t offset, std::size_t bytes) {
  try {
    return in.read_at(offset, bytes);
  } catch (const error& problem) {
    throw damaged_archive(problem.what());
  }
}

void check_limits(const file& in, const chunk_row& row) {
  if (row.size > limits::chunk_bytes) {
    fail_as_damaged(in, fmt::format("a chunk of {} passes the limit of {}", size_text(row.size),
                                    size_text(limits::chunk_bytes)));
  }
  // Above ZSTD_compressBound, which may change between releases of zstd.
  if (row.frame_size == 0 || row.frame_size > row.size + row.size / 128 + 128) {
    fail_as_damaged(in, "a chunk's stored size does not fit its size");
  }
}

void check_frame(const file& in, const chunk_location& chunk, std::string_view frame) {
  if (checksum_of(frame) != chunk.row.checksum) {
    fail_as_damaged(in, fmt::format("the chunk at byte {} does not match its checksum", chunk.offset));
  }
}

packed_chunk read_packed(const file& in, const chunk_location& chunk) {
  packed_chunk packed{chunk.row, read_stored(in, chunk.offset, chunk.row.frame_size)};
  check_frame(in, chunk, packed.frame);
  return packed;
}

std::string read_chunk(const file& in, const chunk_location& chunk) {
  const auto require = [&](bool holds, const char* otherwise) {
    if (!holds) fail_as_damaged(in, fmt::format("the chunk at byte {} {}", chunk.offset, otherwise));
  };
  const std::string frame = read_packed(in, chunk).frame;
  // The magic number keeps out zstd's early formats, whose decoders are old code.
  require(frame.size() > 4 && from_bytes<std::uint32_t>(frame) == ZSTD_MAGICNUMBER &&
              ZSTD_getFrameContentSize(frame.data(), frame.size()) == chunk.row.size &&
              ZSTD_findFrameCompressedSize(frame.data(), frame.size()) == frame.size(),
          "is not one zstd frame of its size");
  std::string bytes(chunk.row.size, '\0');
  require(ZSTD_decompressDCtx(decompressor().get(), bytes.data(), bytes.size(), frame.data(), frame.size()) ==
              bytes.size(),
          "cannot be decompressed");
  require(digest_of(bytes) == chunk.row.id, "does not match its id");
  return bytes;
}

std::string_view read_window::at(std::uint64_t offset, std::size_t bytes) {
  constexpr std::uint64_t least_read = 256 << 10;
  if (!held_.holds(range{offset, bytes})) {
    bytes_ = read_stored(in_, offset, std::max<std::uint64_t>(bytes, std::min(least_read, end_ - offset)));
    held_ = {offset, bytes_.size()};
  }
  return std::string_view(bytes_).substr(offset - held_.address, bytes);
}

std::vector<std::string> files_in(const std::string& folder, std::string_view extension) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  if (!listing) fail_with_errno("cannot list " + folder);
  const std::string prefix = folder.ends_with('/') ? folder : folder + '/';
  std::vector<std::string> paths;
  while (const dirent* entry = readdir(listing.get())) {
    const std::string_view name = entry->d_name;
    if (name.ends_with(extension) && !name.starts_with('.')) paths.push_back(prefix + entry->d_name);
  }
  std::ranges::sort(paths);
  return paths;
}

}  // namespace medusa
