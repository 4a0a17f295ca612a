// Stands in for as much of ros2_control as the robot guide's `update` uses, and calls it at 500 Hz.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <optional>

#include "arm.h"

namespace rclcpp {
struct Time {};
struct Duration {
    double seconds() const { return 0.002; }
};
}

namespace controller_interface {
enum class return_type { OK, ERROR };
}

struct Joint {
    double value;
    std::optional<double> get_optional() const { return value; }
    bool set_value(double target) { return value = target, true; }
};

struct ArmController {
    Joint state_interfaces_[2] = {{0}, {0.9}}, command_interfaces_[2] = {};
    arm_agent agent_;
    float goal_[2] = {1, 3};
    double wait_ = 0;
    controller_interface::return_type update(const rclcpp::Time &, const rclcpp::Duration &);
};

#include "update.inc"

int main() {
    ArmController controller;
    arm_init(&controller.agent_, 0, 0);
    Joint *const angles = controller.state_interfaces_;
    for (int tick = 0; tick < 1000; tick++) {
        if (controller.update({}, {}) != controller_interface::return_type::OK) return 1;
        for (int i = 0; i < 2; i++) angles[i].value += 0.067 * (controller.command_interfaces_[i].value - angles[i].value);
    }
    std::printf("%.2f %.2f\n", angles[0].value, angles[1].value);
    return controller.agent_.t != 100;
}
