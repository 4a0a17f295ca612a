// Tensors on onnxruntime, and checks of their values.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace rlserve::detail {

constexpr auto float32 = Ort::TypeToTensorType<float>::type, int32 = Ort::TypeToTensorType<std::int32_t>::type,
               uint8 = Ort::TypeToTensorType<std::uint8_t>::type;

// With a batch axis of 1.
struct TensorType {
    ONNXTensorElementDataType element;
    std::vector<std::int64_t> shape;

    bool operator==(const TensorType &other) const { return element == other.element && shape == other.shape; }
    std::size_t size() const { return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies()); }
};

using TensorTypes = std::map<std::string, TensorType, std::less<>>;

inline Ort::Value new_tensor(const TensorType &type) {
    Ort::AllocatorWithDefaultOptions allocator;
    auto value = Ort::Value::CreateTensor(allocator, type.shape.data(), type.shape.size(), type.element);
    std::memset(value.GetTensorMutableRawData(), 0, value.GetTensorSizeInBytes());
    return value;
}

inline bool is_nan(double value) {
    std::uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits << 1 > std::uint64_t{0x7ff} << 53;
}

// By its bits too, because games build with -ffast-math, under which std::isfinite is always true.
inline bool is_finite(double value) {
    std::uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    volatile std::uint64_t exponent = bits >> 52 & 0x7FF;
    return exponent != 0x7FF;
}

} // namespace rlserve::detail
