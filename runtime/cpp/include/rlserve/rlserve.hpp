// Runs an rlserve policy file on onnxruntime. See docs/cpp.md.
#pragma once

#include "agent.hpp"
#include "errors.hpp"
#include "policy.hpp"
