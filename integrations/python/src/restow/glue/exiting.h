// Keeps a daemon thread from aborting a program that is ending.
//
// Before Python 3.14, a thread that asks for Python's lock while the interpreter shuts down is ended by
// unwinding its stack. PyTorch asks for that lock in a destructor, where unwinding aborts the process.
// The longer an operation takes, the likelier that is, so an allocator that maps memory would raise the
// odds. Such a thread now sleeps until the process is gone, as it does from Python 3.14 on.
#ifndef RESTOW_EXITING_H
#define RESTOW_EXITING_H

#include <unistd.h>

#include <exception>

namespace restow {

inline void let_daemon_threads_sleep_at_exit(int (*is_python_ending)()) {
  static int (*const is_ending)() = is_python_ending;
  static const std::terminate_handler before = std::set_terminate([] {
    while (gettid() != getpid() && is_ending() != 0) {
      pause();
    }
    before();
  });
}

}  // namespace restow

#endif
