// Balances a simulated cart and pole at 50 Hz: control_loop cartpole.onnx [STEPS]
#include <rlserve/rlserve.hpp>

#include <array>
#include <chrono>
#include <cmath>
#include <iostream>
#include <thread>

namespace {

constexpr double period = 0.02;

// Stands in for the robot: a 1 kg cart with a 0.1 kg pole, 1 m long.
struct CartPole {
    std::array<double, 4> sensors{0, 0, 0.05, 0}; // x, x_dot, theta, theta_dot

    void push(double newtons) {
        auto &[x, x_dot, theta, theta_dot] = sensors;
        const double sin = std::sin(theta), cos = std::cos(theta);
        const double drive = (newtons + 0.05 * theta_dot * theta_dot * sin) / 1.1;
        const double theta_ddot = (9.8 * sin - cos * drive) / (0.5 * (4.0 / 3 - 0.1 * cos * cos / 1.1));
        x += period * x_dot, x_dot += period * (drive - 0.05 * theta_ddot * cos / 1.1);
        theta += period * theta_dot, theta_dot += period * theta_ddot;
    }

    bool has_fallen() const { return std::abs(sensors[0]) > 2.4 || std::abs(sensors[2]) > 0.2095; }
};

} // namespace

int main(int count, char **arguments) try {
    if (count < 2) throw std::invalid_argument("Name a policy: control_loop cartpole.onnx [STEPS]");
    const rlserve::Policy policy(arguments[1]);
    if (policy.manifest().value("control_period", period) != period) {
        throw std::invalid_argument("This loop runs at 50 Hz, but the policy was trained for another rate.");
    }
    rlserve::AgentOptions options;
    options.deterministic = true;
    rlserve::Agent agent(policy, options);

    using Clock = std::chrono::steady_clock;
    CartPole robot;
    auto tick = Clock::now();
    std::chrono::duration<double, std::micro> slowest{0};
    for (const int steps = count > 2 ? std::stoi(arguments[2]) : 500; agent.t() < steps && !robot.has_fallen();) {
        const auto start = Clock::now();
        agent.observe("obs", robot.sensors);
        agent.act();
        slowest = std::max<decltype(slowest)>(slowest, Clock::now() - start);
        robot.push(agent.action<std::int32_t>("action")[0] == 1 ? 10 : -10);
        std::this_thread::sleep_until(tick += std::chrono::milliseconds(20)); // From the last tick, so it cannot drift.
    }
    std::cout << "The pole " << (robot.has_fallen() ? "fell" : "is up") << " after " << agent.t()
              << " steps. The slowest decision took " << std::lround(slowest.count()) << " us.\n";
    return robot.has_fallen();
} catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
}
