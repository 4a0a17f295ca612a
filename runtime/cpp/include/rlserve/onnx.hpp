// The few fields of an ONNX file that this host reads by itself.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "protobuf.hpp"

namespace rlserve::detail::onnx {

// Field numbers, from onnx.proto.
constexpr int model_graph = 7, model_metadata = 14;
constexpr int pair_key = 1, pair_value = 2;
constexpr int graph_node = 1, graph_initializer = 5, graph_input = 11, graph_output = 12, graph_value_info = 13;
constexpr int node_input = 1, node_output = 2, node_attribute = 5;
constexpr int attribute_graph = 6, attribute_graphs = 11;
constexpr int tensor_name = 8, value_name = 1;

// An entry of the model's `metadata_props`.
inline std::optional<std::string_view> metadata(std::string_view model, std::string_view key) {
    for (const auto pair : protobuf::contents(model, model_metadata).value_or(std::vector<std::string_view>{})) {
        const auto keys = protobuf::contents(pair, pair_key), values = protobuf::contents(pair, pair_value);
        if (keys && values && !keys->empty() && !values->empty() && keys->back() == key) return values->back();
    }
    return std::nullopt;
}

} // namespace rlserve::detail::onnx
