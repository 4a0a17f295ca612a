// SHA-256 and base64, as far as reading a policy needs them.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

namespace rlserve::detail {

// FIPS 180-4. Its constants are the first 32 fractional bits of the square and cube roots of the first primes.
inline std::array<std::uint8_t, 32> sha256(std::string message) {
    std::uint32_t hash[8], k[64], w[64];
    const auto bits = [](double root) { return static_cast<std::uint32_t>(std::ldexp(root - std::floor(root), 32)); };
    for (int n = 2, found = 0; found < 64; ++n) {
        int divisor = 2;
        while (n % divisor) ++divisor;
        if (divisor < n) continue;
        if (found < 8) hash[found] = bits(std::sqrt(n));
        k[found++] = bits(std::cbrt(n));
    }
    const std::uint64_t length = 8 * std::uint64_t{message.size()};
    message += '\x80';
    message.append((120 - message.size() % 64) % 64, '\0');
    for (int shift = 56; shift >= 0; shift -= 8) message += static_cast<char>(length >> shift);

    const auto turn = [](std::uint32_t x, int by) { return x >> by | x << (32 - by); };
    for (std::size_t block = 0; block < message.size(); block += 64) {
        for (int i = 0; i < 16; ++i) {
            w[i] = 0;
            for (int j = 0; j < 4; ++j) w[i] = w[i] << 8 | static_cast<std::uint8_t>(message[block + 4 * i + j]);
        }
        for (int i = 16; i < 64; ++i) {
            const auto p = w[i - 15], q = w[i - 2];
            w[i] = w[i - 16] + (turn(p, 7) ^ turn(p, 18) ^ p >> 3) + w[i - 7] + (turn(q, 17) ^ turn(q, 19) ^ q >> 10);
        }
        auto [a, b, c, d, e, f, g, h] = hash;
        for (int i = 0; i < 64; ++i) {
            const auto first = h + (turn(e, 6) ^ turn(e, 11) ^ turn(e, 25)) + ((e & f) ^ (~e & g)) + k[i] + w[i];
            const auto second = (turn(a, 2) ^ turn(a, 13) ^ turn(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
            h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
        }
        int i = 0;
        for (const auto word : {a, b, c, d, e, f, g, h}) hash[i++] += word;
    }
    std::array<std::uint8_t, 32> digest{};
    for (int i = 0; i < 32; ++i) digest[i] = static_cast<std::uint8_t>(hash[i / 4] >> (24 - 8 * (i % 4)));
    return digest;
}

inline std::string to_hex(const std::array<std::uint8_t, 32> &bytes) {
    std::string text;
    for (const int byte : bytes) text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    return text;
}

inline std::string from_base64(std::string_view text) {
    constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::string bytes;
    std::uint32_t held = 0, count = 0;
    for (const char letter : text.substr(0, text.find('='))) {
        held = held << 6 | (digits.find(letter) & 63);
        if ((count += 6) >= 8) bytes += static_cast<char>(held >> (count -= 8));
    }
    return bytes;
}

} // namespace rlserve::detail
