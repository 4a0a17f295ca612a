// Stands in for as much of ros2_control as the robot guide's `update` uses, and calls it at 500 Hz for 0.2 s.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <optional>
#include <vector>

#include "walk.h"

namespace rclcpp {
struct Time {};
struct Duration {
    double seconds() const { return 0.002; }
};
}

namespace controller_interface {
enum class return_type { OK, ERROR };
}

struct Interface {
    double value;
    std::optional<double> get_optional() const { return value; }
    bool set_value(double target) { return value = target, true; }
};

struct WalkController {
    std::vector<Interface> state_interfaces_{4 + 3 + 2 * 29}, command_interfaces_{29};
    walk_agent agent_;
    float command_[3] = {0.5, 0, 0};
    double wait_ = 0;
    controller_interface::return_type update(const rclcpp::Time &, const rclcpp::Duration &);
};

#include "update.inc"

int main() {
    WalkController controller;
    walk_init(&controller.agent_, 0, 0);
    controller.state_interfaces_[0].value = 1;
    controller.state_interfaces_[4 + 3 + WALK_JOINT_POS_LEFT_KNEE_JOINT].value = 0.3;
    for (int tick = 0; tick < 100; tick++) {
        if (controller.update({}, {}) != controller_interface::return_type::OK) return 1;
    }
    for (const Interface &motor : controller.command_interfaces_) std::printf("%f\n", motor.value);
    return controller.agent_.t != 10;
}
