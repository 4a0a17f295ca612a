/* Stands in for a robot under the robot guide's loop. Of its 11 readings, the first is from an IMU that has not started. */
#include <stdio.h>

#include "walk.h"

static int readings;

int read_sensors(walk_obs *obs, double period) {
    *obs = (walk_obs){.base_quat = {readings > 0}, .command = {0.5}, .joint_pos = {[WALK_JOINT_POS_LEFT_KNEE_JOINT] = 0.3f}};
    return period == 0.02 && ++readings <= 11;
}

void send(const float *targets, const float *stiffness, const float *damping) {
    if (readings < 11 || stiffness[WALK_JOINT_POS_TARGET_LEFT_KNEE_JOINT] != 150 || damping[0] != 2) return;
    for (int i = 0; i < 29; i++) printf("%f\n", targets[i]);
}
