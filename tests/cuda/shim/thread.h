// What a kernel knows of the CUDA thread that is running. The scheduler sets it at each switch.
struct Thread {
    struct {
        unsigned x, y;
    } index, block;
    void (*barrier)(int line);
};
