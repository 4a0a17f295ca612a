// A policy's shortcuts: tensors that can stand in for others when an input has a given value, such as the raw scores
// for the masked ones when everything is allowed. docs/format.md defines them.
#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "errors.hpp"
#include "onnx.hpp"

namespace rlserve::detail {

// Inputs that are filled with one value.
using Fixed = std::map<std::string, double>;

// For a tensor, the one that its readers may read instead.
using StandIns = std::map<std::string, std::string, std::less<>>;

struct Shortcut {
    Fixed when;
    std::string tensor, use;
};

inline void from_json(const nlohmann::json &json, Shortcut &shortcut) {
    json.at("when").get_to(shortcut.when);
    json.at("tensor").get_to(shortcut.tensor);
    json.at("use").get_to(shortcut.use);
}

inline std::vector<Shortcut> read_shortcuts(std::string_view bytes, const std::string &name) {
    const auto text = onnx::metadata(bytes, "rlserve.shortcuts");
    if (!text) return {};
    try {
        return nlohmann::json::parse(*text).at("shortcuts").get<std::vector<Shortcut>>();
    } catch (const nlohmann::json::exception &error) {
        fail<InvalidModelError>(name, " has damaged shortcuts: ", error.what(), ". Export it again.");
    }
}

inline StandIns stand_ins(const std::vector<Shortcut> &shortcuts, const Fixed &fixed) {
    StandIns found;
    for (const auto &[when, tensor, use] : shortcuts) {
        if (!std::includes(fixed.begin(), fixed.end(), when.begin(), when.end())) continue;
        // Shortcuts are listed in graph order, so the stand-in of a stand-in is already known.
        const auto further = found.find(use);
        found[tensor] = further == found.end() ? use : further->second;
    }
    return found;
}

} // namespace rlserve::detail
