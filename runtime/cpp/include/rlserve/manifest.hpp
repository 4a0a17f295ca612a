// Reads a policy file's manifest and verifies the file whole, without running it. docs/format.md defines both.
#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "encodings.hpp"
#include "errors.hpp"
#include "onnx.hpp"

namespace rlserve::detail {

constexpr int model_format_version = 1;

// An observation, an action or a state.
struct Entry {
    std::string name, tensor;
    std::vector<std::int32_t> sizes, start; // Of each branch. Empty unless it is discrete.
    bool masked = false;
    bool takes_infinity = false; // A clip makes every value finite before the network sees it.
};

inline void from_json(const nlohmann::json &json, Entry &entry) {
    const auto list = [&](const char *key) { return json.value(key, std::vector<std::int32_t>{}); };
    entry = {json.at("name"), json.at("tensor"), list("sizes"), list("start"), json.value("masked", false)};
    const auto has = [&](const char *key, const nlohmann::json &value) {
        const auto values = json.value(key, nlohmann::json::array());
        return std::find(values.begin(), values.end(), value) != values.end();
    };
    const auto is_bounded = [&](const char *key) { return json.contains(key) && !has(key, nullptr); };
    entry.takes_infinity = (json.contains("outside") && is_bounded("low") && is_bounded("high")) ||
                           (json.contains("clip") && !has("scale", 0));
}

inline std::string_view manifest_text(std::string_view bytes, const std::string &name) {
    const auto refuse = [&](const char *fault) { fail<InvalidModelError>(name, " ", fault); };
    if (bytes.empty()) refuse("is empty (0 bytes). Copy or export it again.");
    if (bytes.rfind("version https://git-lfs", 0) == 0) refuse("is a Git LFS pointer. Run `git lfs pull`.");
    if (bytes.front() != '\x08') refuse("is not an ONNX file. Pass a file that `rlserve export` wrote.");
    if (!protobuf::fields(bytes)) {
        refuse("is truncated or damaged: its bytes do not form a policy. Copy or export it again.");
    }
    if (const auto text = onnx::metadata(bytes, "rlserve.manifest")) return *text;
    fail<InvalidModelError>(name, " is an ONNX model with no rlserve manifest. Make it a policy with `rlserve adopt`.");
}

// Checks the format before all else, since a later one may differ in any way.
inline nlohmann::json read_manifest(std::string_view bytes, const std::string &name, bool verify) {
    const auto text = manifest_text(bytes, name);
    auto manifest = nlohmann::json::parse(text, nullptr, false);
    if (!manifest.contains("model_format_version") || !manifest["model_format_version"].is_number_integer()) {
        fail<InvalidModelError>(name, " has a damaged manifest. Copy or export the file again.");
    }
    if (const auto &version = manifest["model_format_version"]; version != model_format_version) {
        fail<IncompatibleModelError>(name, " is in model format ", version, ", but this host reads format ",
                                     model_format_version, ". Upgrade it.");
    }
    if (const auto features = manifest.value("requires", nlohmann::json()); !features.empty()) {
        fail<IncompatibleModelError>(name, " requires ", features, ", which this host does not know. Upgrade it.");
    }
    if (verify) {
        const auto recorded = manifest.value("sha256", "");
        std::string blanked(bytes);
        if (const auto place = text.rfind(recorded); place != text.npos) {
            blanked.replace(text.data() - bytes.data() + place, recorded.size(), recorded.size(), '0');
        }
        if (to_hex(sha256(std::move(blanked))) != recorded) {
            fail<InvalidModelError>(name, " does not match its checksum: it was damaged or edited after export. "
                                          "Copy or export it again.");
        }
    }
    return manifest;
}

} // namespace rlserve::detail
