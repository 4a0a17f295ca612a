// What rlserve throws. A message says what was found, and what to do.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace rlserve {

struct Error : std::runtime_error {
    using runtime_error::runtime_error;
};

// A policy file is damaged, or is not a policy.
struct InvalidModelError : Error {
    using Error::Error;
};

// A policy file is whole, but in a format that this host does not read.
struct IncompatibleModelError : Error {
    using Error::Error;
};

// An argument is wrong, or the policy computed NaN or infinity from it. The agent's state and noise are unchanged.
struct InputError : Error {
    using Error::Error;
};

namespace detail {

template <class E, class... Parts> [[noreturn]] void fail(const Parts &...parts) {
    std::ostringstream message;
    (message << ... << parts);
    throw E(message.str());
}

} // namespace detail
} // namespace rlserve
