// What a kernel asks of the world outside it: the time, printf, and ways to fail.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "emulator/ptx/machine.hpp"
#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

// One thread's view of memory during a call.
struct caller {
  const instruction& step;
  warp& w;
  unsigned lane;

  [[nodiscard]] u64 load(space where, u64 address, unsigned size) const {
    u64 bits = 0;
    std::memcpy(&bits, w.owner->locate(step, w, lane, where, address, size, false), size);
    return bits;
  }

  [[nodiscard]] u64 argument(std::size_t index, unsigned size = 8) const {
    return load(space::local, w.read(step.operands[index], lane), size);
  }

  [[nodiscard]] std::string text(u64 address) const {
    if (address == 0) return "(null)";
    std::string read;
    while (const u64 c = load(space::generic, address++, 1)) read += static_cast<char>(c);
    return read;
  }
};

template <class T>
void append_formatted(std::string& out, const std::string& format, T argument) {
  const int length = std::snprintf(nullptr, 0, format.c_str(), argument);
  if (length <= 0) return;
  const std::size_t start = out.size();
  out.resize(start + static_cast<std::size_t>(length));
  std::snprintf(out.data() + start, static_cast<std::size_t>(length) + 1, format.c_str(), argument);
}

// Returns how many arguments the format used. They lie at `next`, each aligned to its size.
u32 format_text(const caller& thread, std::string_view format, u64 next, std::string& out) {
  u32 used = 0;
  const auto take = [&](unsigned size) {
    ++used;
    next = round_up(next, size) + size;
    return thread.load(space::generic, next - size, size);
  };
  while (!format.empty()) {
    const std::size_t end = format[0] == '%' ? format.find_first_not_of("-+ #0123456789.*hlzjt", 1) : 0;
    if (end == 0 || end == std::string_view::npos) {
      out += format[0];
      format.remove_prefix(1);
      continue;
    }
    const std::string_view written = format.substr(0, end + 1);
    format.remove_prefix(written.size());
    std::string flags;
    for (const char c : written.substr(0, end)) {
      if (c == '*') {
        flags += std::to_string(static_cast<s32>(take(4)));
      } else if (std::strchr("lzjt", c) == nullptr) {
        flags += c;
      }
    }
    const char conversion = written.back();
    const bool wide = written.find_first_of("lzjt") != std::string_view::npos;
    const auto is = [&](std::string_view set) { return set.find(conversion) != std::string_view::npos; };
    if (is("diouxX") && wide) {
      append_formatted(out, flags + "ll" + conversion, static_cast<unsigned long long>(take(8)));
    } else if (is("diouxXc")) {
      append_formatted(out, flags + conversion, static_cast<unsigned>(take(4)));
    } else if (is("fFeEgGaA")) {
      append_formatted(out, flags + conversion, std::bit_cast<double>(take(8)));
    } else if (is("s")) {
      append_formatted(out, flags + conversion, thread.text(take(8)).c_str());
    } else if (is("p")) {
      append_formatted(out, flags + conversion, reinterpret_cast<void*>(take(8)));
    } else {
      out += is("%") ? "%" : written;
    }
  }
  return used;
}

}  // namespace

// Every clock counts nanoseconds.
void run_clock(const instruction& step, warp& w, u32 lanes) {
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  for_each_lane(lanes, [&](unsigned lane) {
    w.write(step.operands[0], lane, static_cast<u64>(now.count()) >> step.offset);
  });
}

// PTX allows a sleep of no time at all. A loop that sleeps is waiting, so it counts towards a yield.
void run_sleep(const instruction&, warp& w, u32) { ++w.stale_polls; }

void run_trap(const instruction& step, warp& w, u32 lanes) {
  w.owner->fail(fault_kind::trap, step, w, first_lane(lanes), "the kernel trapped");
}

void run_printf(const instruction& step, warp& w, u32 lanes) {
  std::string out;
  for_each_lane(lanes, [&](unsigned lane) {
    const caller thread{step, w, lane};
    const u64 format = thread.argument(1);
    const u32 used =
        format == 0 ? ~u32{0} : format_text(thread, thread.text(format), thread.argument(2), out);
    std::memcpy(w.owner->locate(step, w, lane, space::local, w.read(step.operands[0], lane), 4, true), &used,
                4);
  });
  std::fwrite(out.data(), 1, out.size(), stdout);
  std::fflush(stdout);
}

void run_failed_assertion(const instruction& step, warp& w, u32 lanes) {
  const caller thread{step, w, first_lane(lanes)};
  w.owner->fail(
      fault_kind::assertion, step, w, thread.lane,
      fmt::format("{}:{}: {}: assertion `{}` failed", thread.text(thread.argument(1)), thread.argument(2, 4),
                  thread.text(thread.argument(3)), thread.text(thread.argument(0))));
}

}  // namespace medusa::emulator::ptx
