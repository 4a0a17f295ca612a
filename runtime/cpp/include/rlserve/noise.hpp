// Counter-based noise: a pure function of the seed, the agent's id, the decision's number and the column.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "encodings.hpp"
#include "errors.hpp"

namespace rlserve {

// A whole number below 2^53, or UTF-8 text. Agents with other ids get independent noise.
using AgentId = std::variant<std::int64_t, std::string>;

namespace detail {

constexpr std::int64_t counter_limit = std::int64_t{1} << 53;

inline std::int64_t checked_counter(const char *name, std::int64_t value) {
    if (value < 0 || value >= counter_limit) fail<InputError>(name, " is ", value, ", but must be from 0 to 2^53 - 1.");
    return value;
}

// Output `index` of SplitMix64 seeded with `key`.
constexpr std::uint64_t draw(std::uint64_t key, std::uint64_t index) {
    auto z = key + 0x9E3779B97F4A7C15 * (index + 1);
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

inline std::uint64_t agent_key(std::int64_t seed, const AgentId &id) {
    if (const auto *number = std::get_if<std::int64_t>(&id)) return draw(seed, checked_counter("id", *number));
    const auto digest = sha256(std::get<std::string>(id));
    std::uint64_t number = 0;
    for (int i = 7; i >= 0; --i) number = number << 8 | digest[i];
    return draw(seed, number);
}

inline void fill_noise(std::uint64_t key, std::int64_t t, float *out, std::size_t columns) {
    const auto decision = draw(key, t);
    for (std::size_t j = 0; j < columns; ++j) out[j] = (static_cast<float>(draw(decision, j) >> 41) + 0.5f) / (1 << 23);
}

} // namespace detail
} // namespace rlserve
