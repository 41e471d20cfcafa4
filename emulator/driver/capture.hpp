// Stream capture. Each refusal here also invalidates the captures that cause it.
#pragma once

#include "emulator/driver/stream.hpp"

namespace medusa::emulator {

// Fails if the stream's capture is invalid, or if it is the legacy stream and would have to wait
// for a capturing one.
void check_capture_allows_work(const stream& target);

// For what cannot be captured.
void refuse_if_capturing(const stream& target);
void refuse_if_capturing_in(const context& owner);
[[noreturn]] void refuse_captured_event(const event& observed);

// For calls that cuThreadExchangeStreamCaptureMode describes as potentially unsafe.
void refuse_if_unsafe();

void capture_work(stream& target, shared_work captured);
void capture_wait(stream& waiter, const event& awaited);

// The stream is being destroyed in the middle of a capture.
void abandon_capture(stream& member);

}  // namespace medusa::emulator
