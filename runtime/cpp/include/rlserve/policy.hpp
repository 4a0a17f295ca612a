// A loaded policy.
#pragma once

#include <filesystem>
#include <fstream>
#include <memory>
#include <string>

#include "graph.hpp"

namespace rlserve {

struct LoadOptions {
    int threads = 1;    // For one step.
    bool verify = true; // Check the checksum, and replay the file's reference trajectory here.
};

// Cheap to copy, and safe to share between threads. Its agents keep it alive.
class Policy {
  public:
    explicit Policy(const std::filesystem::path &path, LoadOptions options = {})
        : Policy(read(path), path.string(), options) {}

    static Policy from_bytes(const void *data, std::size_t size, LoadOptions options = {}) {
        return Policy({static_cast<const char *>(data), size}, "The policy", options);
    }

    const nlohmann::json &manifest() const { return graph_->manifest; }

  private:
    friend class Agent;
    std::shared_ptr<detail::Graph> graph_;

    Policy(std::string_view bytes, const std::string &name, LoadOptions options) {
        if (options.threads < 1) detail::fail<InputError>("threads is ", options.threads, ", but must be at least 1.");
        graph_ = detail::blaming_the_file(
            name, [&] { return std::make_shared<detail::Graph>(bytes, name, options.threads, options.verify); });
    }

    static std::string read(const std::filesystem::path &path) {
        std::error_code error;
        const auto size = std::filesystem::file_size(path, error);
        std::string bytes(error ? 0 : size, '\0');
        if (error || !std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size())) {
            const auto reason = error ? error.message() : "it cannot be opened";
            detail::fail<InputError>("Cannot read ", path.string(), ": ", reason, ". Pass an ONNX policy's path.");
        }
        return bytes;
    }
};

} // namespace rlserve
