// Lets the tests in tests/hosts use the C++ host. Each mode prints JSON.
//   driver play POLICY VECTORS       Every step's results, or the error that it threw.
//   driver threads POLICY CASES      The same for a list of vectors, each on its own thread, sharing the policy.
//   driver sessions POLICY VECTORS   Sessions opened by the agents, and each step's sessions, allocations and model.
//   driver cost POLICY VECTORS       Allocations and time for a step, beside those of the bare onnxruntime call.
//   driver sha256 TEXT...
#define ORT_API_MANUAL_INIT
#include <rlserve/rlserve.hpp>

#include <chrono>
#include <cstdlib>
#include <future>
#include <iostream>
#include <mutex>
#include <utility>

using nlohmann::json;

static thread_local std::size_t allocations = 0, allocations_in_run = 0, sessions_opened = 0;
static thread_local const OrtSession *last_run = nullptr;
static std::map<const OrtSession *, std::string> models;

[[gnu::noinline]] void *operator new(std::size_t size) {
    ++allocations;
    if (void *memory = std::malloc(size ? size : 1)) return memory;
    throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void *memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void *memory, std::size_t) noexcept { std::free(memory); }

// onnxruntime's own table of functions, but it records each session's model, and what each Run runs and allocates.
void watch_onnxruntime() {
    static const OrtApi *const real = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    static OrtApi watching = *real;
    watching.CreateSessionFromArray = [](const OrtEnv *env, const void *model, std::size_t size,
                                         const OrtSessionOptions *options, OrtSession **session) noexcept {
        static std::mutex mutex;
        auto *status = real->CreateSessionFromArray(env, model, size, options, session);
        const std::lock_guard lock(mutex);
        models[*session].assign(static_cast<const char *>(model), size);
        ++sessions_opened;
        return status;
    };
    watching.Run = [](OrtSession *session, auto... arguments) noexcept {
        const auto before = allocations;
        auto *status = real->Run(session, arguments...);
        allocations_in_run += allocations - before;
        last_run = session;
        return status;
    };
    Ort::InitApi(&watching);
}

// One agent's inputs for a step. In JSON, null stands for NaN.
struct Inputs {
    std::map<std::string, std::vector<double>> reals, masks;
    std::map<std::string, std::vector<std::int64_t>> integers;

    Inputs(const json &step, std::size_t row) {
        for (const auto &[name, rows] : step["obs"].items()) {
            for (const auto &value : rows[row]) {
                if (rows[row][0].is_number_integer()) integers[name].push_back(value);
                else reals[name].push_back(value.is_null() ? NAN : value.get<double>());
            }
        }
        for (const auto &[name, rows] : step["mask"].items()) {
            for (const auto &value : rows[row]) masks[name].push_back(value.is_null() ? NAN : value.get<double>());
        }
    }

    void act(rlserve::Agent &agent) const {
        for (const auto &[name, values] : reals) agent.observe(name, values);
        for (const auto &[name, values] : integers) agent.observe(name, values);
        for (const auto &[name, values] : masks) agent.mask(name, values);
        agent.act();
    }
};

template <class Work> json or_error(Work work) {
    const auto described = [](const char *kind, const std::exception &error) {
        return json{{"error", kind}, {"message", error.what()}};
    };
    try {
        return work();
    } catch (const rlserve::InputError &error) {
        return described("InputError", error);
    } catch (const rlserve::InvalidModelError &error) {
        return described("InvalidModelError", error);
    } catch (const rlserve::IncompatibleModelError &error) {
        return described("IncompatibleModelError", error);
    }
}

std::vector<rlserve::Agent> agents_of(const rlserve::Policy &policy, const json &vectors) {
    std::vector<rlserve::Agent> agents;
    for (const auto &id : vectors["ids"]) {
        rlserve::AgentOptions options;
        options.seed = vectors["seed"], options.t = vectors["t"];
        options.id = id.is_string() ? rlserve::AgentId(id.get<std::string>()) : id.get<std::int64_t>();
        if (vectors.contains("temperature")) options.temperature = vectors["temperature"];
        if (vectors.contains("epsilon")) options.epsilon = vectors["epsilon"];
        options.extras = vectors.value("extras", std::vector<std::string>{});
        agents.emplace_back(policy, options);
    }
    return agents;
}

json play(const rlserve::Policy &policy, const json &vectors) {
    auto agents = agents_of(policy, vectors);
    auto results = json::array();
    for (const auto &step : vectors["steps"]) {
        results.push_back(or_error([&] {
            json result;
            for (std::size_t row = 0; row < agents.size(); ++row) {
                auto &agent = agents[row];
                if (step["reset"][row]) agent.reset();
                Inputs(step, row).act(agent);
                const auto listed = [](auto view) { return json(std::vector(view.begin(), view.end())); };
                for (const auto &action : policy.manifest()["actions"]) {
                    const std::string name = action["name"];
                    result["action"][name][row] = action["kind"] == "discrete"
                                                      ? listed(agent.action<std::int32_t>(name))
                                                      : listed(agent.action<float>(name));
                }
                for (const std::string name : vectors.value("extras", json::array())) {
                    result["extras"][name][row] = listed(agent.extra<float>(name));
                }
                result["log_prob"][row] = agent.log_prob();
            }
            return result;
        }));
    }
    return results;
}

json play_on_threads(const rlserve::Policy &policy, const json &cases) {
    std::vector<std::future<json>> threads;
    for (const auto &vectors : cases) threads.push_back(std::async(std::launch::async, play, policy, vectors));
    auto results = json::array();
    for (auto &thread : threads) results.push_back(thread.get());
    return results;
}

json sessions(const rlserve::Policy &policy, const json &vectors) {
    sessions_opened = 0;
    auto agents = agents_of(policy, vectors);
    json result{{"opened_by_agents", std::exchange(sessions_opened, 0)}};
    for (const auto &step : vectors["steps"]) {
        const Inputs inputs(step, 0);
        allocations = allocations_in_run = 0;
        inputs.act(agents[0]);
        const auto own = allocations - allocations_in_run;
        std::string hex;
        for (const unsigned char byte : models.at(last_run)) {
            hex += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
        }
        result["steps"].push_back(
            {{"opened", std::exchange(sessions_opened, 0)}, {"allocations", own}, {"model", hex}});
    }
    return result;
}

// The bare call has its tensors made beforehand, and asks for the same outputs.
json cost(const char *path, const json &vectors) {
    const rlserve::Policy policy(path);
    rlserve::Agent agent(policy);
    const Inputs inputs(vectors["steps"][0], 0);

    Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "bare");
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1).SetInterOpNumThreads(1);
    Ort::Session session(env, path, options);
    const auto &recorded = policy.manifest()["reference"]["steps"][0];
    const auto &extras = policy.manifest()["extras"];
    std::array<std::vector<const char *>, 2> names;
    std::array<std::vector<Ort::Value>, 2> values;
    for (const int side : {0, 1}) {
        for (const auto &[name, stored] : recorded[side ? "outputs" : "inputs"].items()) {
            if (std::count(extras.begin(), extras.end(), name)) continue;
            using namespace rlserve::detail;
            TensorType type{stored["dtype"] == "int32"   ? int32
                            : stored["dtype"] == "uint8" ? uint8
                                                         : float32,
                            stored["shape"]};
            type.shape[0] = 1;
            names[side].push_back(name.c_str());
            auto &value = values[side].emplace_back(new_tensor(type));
            const auto bytes = from_base64(stored["data"].get<std::string>());
            std::memcpy(value.GetTensorMutableRawData(), bytes.data(), value.GetTensorSizeInBytes());
        }
    }
    const Ort::RunOptions run_options;
    const std::array<std::function<void()>, 2> steps{[&] { inputs.act(agent); },
                                                     [&] {
                                                         session.Run(run_options, names[0].data(), values[0].data(),
                                                                     names[0].size(), names[1].data(), values[1].data(),
                                                                     names[1].size());
                                                     }};

    json result;
    for (int round = 0; round < vectors.value("rounds", 5); ++round) {
        for (const int side : {0, 1}) {
            const auto start = std::chrono::steady_clock::now();
            allocations = allocations_in_run = 0;
            for (int call = 0; call < 20; ++call) steps[side]();
            const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
            const auto own = allocations - allocations_in_run, in_run = allocations_in_run;
            result[side ? "bare" : "rlserve"]["allocations"] = {{"own", own}, {"onnxruntime", in_run}};
            result[side ? "bare" : "rlserve"]["us"].push_back(elapsed.count() / 20);
        }
    }
    return result;
}

int main(int count, char **arguments) {
    const std::string mode = arguments[1];
    watch_onnxruntime();
    std::cout << or_error([&] {
                     if (mode == "sha256") {
                         json digests;
                         for (int i = 2; i < count; ++i)
                             digests.push_back(rlserve::detail::to_hex(rlserve::detail::sha256(arguments[i])));
                         return digests;
                     }
                     const auto vectors = json::parse(std::ifstream(arguments[3]));
                     if (mode == "cost") return cost(arguments[2], vectors);
                     const rlserve::Policy policy(arguments[2], {1, !vectors.contains("unverified")});
                     if (mode == "threads") return play_on_threads(policy, vectors);
                     return mode == "sessions" ? sessions(policy, vectors) : play(policy, vectors);
                 }).dump(-1, ' ', false, json::error_handler_t::replace);
}
