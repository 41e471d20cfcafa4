#pragma once

#include <utility>

namespace medusa {

// Runs an action, which must not throw, when its scope ends, unless it is dismissed first.
template <typename Action>
class scope_exit {
 public:
  explicit scope_exit(Action action) : action_(std::move(action)) {}
  scope_exit(const scope_exit&) = delete;
  scope_exit& operator=(const scope_exit&) = delete;
  ~scope_exit() {  // NOLINT(bugprone-exception-escape)
    if (armed_) action_();
  }

  void dismiss() { armed_ = false; }

 private:
  Action action_;
  bool armed_ = true;
};

}  // namespace medusa
