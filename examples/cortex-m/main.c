/* Balances a pole with no speed sensors. The policy's memory must work the speeds out from the positions. */
#include "board.h"
#include "pole.h"

enum { STEPS = 500 };

typedef struct {
    float x, x_dot, theta, theta_dot;
} Cart;

/* Stands in for the motor and the world: Gymnasium's CartPole, for small angles. */
static void push(Cart *cart, float force) {
    const float period = (float)POLE_CONTROL_PERIOD, drive = force / 1.1f;
    const float theta_acc = (9.8f * cart->theta - drive) / 0.6212f;
    cart->x += period * cart->x_dot;
    cart->x_dot += period * (drive - 0.05f * theta_acc / 1.1f);
    cart->theta += period * cart->theta_dot;
    cart->theta_dot += period * theta_acc;
}

static int fail(const char *reason) {
    print(reason);
    print("\n");
    return 1;
}

int main(void) {
    pole_agent agent;
    int status = pole_self_test();
    if (status) return fail(pole_error(status));
    pole_init(&agent, 7, 0);
    agent.temperature = 0;

    Cart cart = {0.02f, 0, -0.03f, 0};
    const uint32_t start = instructions();
    for (int step = 0; step < STEPS; step++) {
        const pole_obs obs = {{[POLE_OBS_X] = cart.x, [POLE_OBS_THETA] = cart.theta}};
        pole_decision decision;
        if ((status = pole_act(&agent, &obs, NULL, &decision))) return fail(pole_error(status));
        push(&cart, decision.action[0] == POLE_ACTION_RIGHT ? 10 : -10);
        if (cart.theta * cart.theta > 0.21f * 0.21f || cart.x * cart.x > 2.4f * 2.4f) return fail("The pole fell.");
    }
    const uint32_t each = (instructions() - start) / STEPS;
    print("The pole is up after 500 steps, of ");
    print_number(each);
    print(" instructions each.\n");
    return 0;
}
