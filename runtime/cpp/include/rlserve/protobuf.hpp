// Protobuf's wire format, as far as reading and pruning a policy need it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rlserve::detail::protobuf {

enum WireType { varint = 0, fixed64 = 1, delimited = 2, fixed32 = 5 };

struct Field {
    std::uint64_t tag;
    std::string_view bytes;   // All of it, to copy unchanged.
    std::string_view content; // The string or message, if it is one.

    // Whether it is a string or a message with this number.
    bool is(std::uint64_t number) const { return tag == number * 8 + delimited; }
};

// A message's fields in order, or nothing if it is malformed.
inline std::optional<std::vector<Field>> fields(std::string_view message) {
    bool whole = true;
    const auto read_varint = [&] {
        std::uint64_t value = 0;
        for (int shift = 0; shift < 64 && !message.empty(); shift += 7) {
            const auto byte = static_cast<std::uint8_t>(message.front());
            message.remove_prefix(1);
            value |= std::uint64_t{byte & 127u} << shift;
            if (byte < 128) return value;
        }
        whole = false;
        return value;
    };
    std::vector<Field> found;
    while (!message.empty()) {
        const auto start = message;
        const auto tag = read_varint(), type = tag % 8;
        std::uint64_t length = 0;
        if (type == varint) read_varint();
        else if (type == delimited) length = read_varint();
        else if (type == fixed64) length = 8;
        else if (type == fixed32) length = 4;
        else whole = false;
        if (!whole || length > message.size()) return std::nullopt;
        const auto content = message.substr(0, length);
        message.remove_prefix(length);
        found.push_back({tag, start.substr(0, start.size() - message.size()), content});
    }
    return found;
}

// The strings or messages that have this number, or nothing if the message is malformed.
inline std::optional<std::vector<std::string_view>> contents(std::string_view message, std::uint64_t number) {
    const auto all = fields(message);
    if (!all) return std::nullopt;
    std::vector<std::string_view> found;
    for (const auto &field : *all) {
        if (field.is(number)) found.push_back(field.content);
    }
    return found;
}

// Adds a string or a message to `message`.
inline void append(std::string &message, std::uint64_t number, std::string_view content) {
    for (auto value : {number * 8 + delimited, std::uint64_t{content.size()}}) {
        for (; value >= 128; value >>= 7) message += static_cast<char>(value | 128);
        message += static_cast<char>(value);
    }
    message += content;
}

} // namespace rlserve::detail::protobuf
