/* Written by rlserve. Do not edit it: run `rlserve compile` again.
 *
 *     ${name}_agent agent;
 *     ${name}_init(&agent, seed, id);
 *     ...
 *     int status = ${name}_act(&agent, &obs, mask, &decision);
 *     if (status) puts(${name}_error(status));
 *
 * It allocates nothing, calls no library and has no mutable globals. Different agents may act on different threads.
 * ${promise}
 */
#ifndef ${NAME}_POLICY_H
#define ${NAME}_POLICY_H

#include <stddef.h>
#include <stdint.h>

#ifndef ${NAME}_API /* For a shared library. */
#define ${NAME}_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

${macros}
#define ${NAME}_BUILD ${build} /* Ties this header to its source file. */

/* The most stack that any function here uses. */
#ifdef __OPTIMIZE__
#define ${NAME}_STACK_BYTES ${stack}
#else
#define ${NAME}_STACK_BYTES ${unoptimised_stack}
#endif

/* Raw observations. Each is flat, in C order. */
typedef struct {
${obs}
} ${name}_obs;

/* Actions are in the environment's units and bounds. */
typedef struct {
${decision}
} ${name}_decision;

/* Plain data with no pointers, so a copy goes on exactly as the original does. */
typedef struct {
    uint64_t seed, id; /* With `t`, these decide the noise. */
    uint64_t t;        /* The number of the next decision. A reset does not rewind it. */
    float temperature; /* 0 gives the best action. ${temperature_note} */
    float epsilon;     /* The share of random choices. ${epsilon_note} */
    char name[${name_bytes}];     /* From ${name}_init_named, or empty. */
${agent_state}} ${name}_agent;

/* What a function returns. If that is not 0, it has changed nothing. */
enum {
${statuses}
};
${labels}
/* Starts an agent, which samples as the policy's defaults say. The seed and the id must be below 2^53. */
${NAME}_API int ${name}_init(${name}_agent *agent, uint64_t seed, uint64_t id);

/* The same for an id that is a string in Python: 1 to ${longest_name} bytes of UTF-8. */
${NAME}_API int ${name}_init_named(${name}_agent *agent, uint64_t seed, const char *name);

/* Starts a new episode. */
${NAME}_API void ${name}_reset(${name}_agent *agent);

/* Decides, and advances the agent.
 * `mask` has a byte for each of the ${NAME}_CHOICES discrete choices: 1 allows it, and 0 forbids it. ${mask_note} */
${NAME}_API int ${name}_act(${name}_agent *agent, const ${name}_obs *obs, const uint8_t *mask, ${name}_decision *decision);

/* ${name}_act for each of `count` agents. One that fails does not stop the others. Returns the first status that is not 0.
 * `masks` has one mask after another. `statuses` gets each agent's status, unless it is NULL. */
${NAME}_API int ${name}_act_many(${name}_agent *agents, const ${name}_obs *obs, const uint8_t *masks,
    ${name}_decision *decisions, size_t count, int *statuses);

/* Writes the agent as bytes that Python and JavaScript can restore too. Returns their count, or 0 if it is not valid. */
${NAME}_API size_t ${name}_snapshot(const ${name}_agent *agent, uint8_t bytes[${NAME}_SNAPSHOT_BYTES]);

/* Reads the snapshot of an agent, or of a group of one. */
${NAME}_API int ${name}_restore(${name}_agent *agent, const uint8_t *bytes, size_t size);

/* Replays the policy's reference trajectory, to show that this compiler and processor give the trained actions. */
${NAME}_API int ${name}_self_test(void);

/* What a status means, and what to do. */
${NAME}_API const char *${name}_error(int status);

/* The manifest, as JSON. */
${NAME}_API const char *${name}_manifest(void);

/* ${NAME}_FINGERPRINT as it was when a shared library was built. If they differ, the library does not fit this header. */
${NAME}_API uint32_t ${name}_fingerprint(void);

#ifdef __cplusplus
}
#endif
#endif
