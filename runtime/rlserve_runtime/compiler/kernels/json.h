/* As much JSON as a snapshot's header needs. */

typedef struct {
    const uint8_t *at, *end;
} Text;

static uint8_t *put_text(uint8_t *to, const char *text) {
    while (*text) *to++ = (uint8_t)*text++;
    return to;
}

static uint8_t *put_string(uint8_t *to, const char *text) {
    for (*to++ = '"'; *text; text++) {
        const uint8_t byte = (uint8_t)*text;
        if (byte >= ' ' && byte != '"' && byte != '\\') {
            *to++ = byte;
        } else {
            to = put_text(to, "\\u00");
            *to++ = (uint8_t)('0' + byte / 16);
            *to++ = (uint8_t)"0123456789abcdef"[byte % 16];
        }
    }
    return put_text(to, "\"");
}

/* Sets the decimal digits, lowest first, to digits * factor + carry. Returns how many there are then. */
static int multiply_digits(uint8_t *digits, int count, int factor, int carry) {
    for (int i = 0; i < count; i++, carry /= 10) digits[i] = (uint8_t)((carry += digits[i] * factor) % 10);
    if (carry) digits[count++] = (uint8_t)carry;
    return count;
}

/* Writes whole * 2^power exactly, for any float or 64-bit integer. */
static uint8_t *put_number(uint8_t *to, uint64_t whole, int power) {
    uint8_t digits[120];
    int count = 0;
    for (; whole % 2 == 0 && power < 0; power++) whole >>= 1;
    for (int bit = 0; bit < 64; bit++, whole <<= 1) count = multiply_digits(digits, count, 2, (int)(whole >> 63));
    for (int i = 0; i < power || i < -power; i++) count = multiply_digits(digits, count, power < 0 ? 5 : 2, 0);
    if (!count) *to++ = '0';
    while (count) *to++ = (uint8_t)('0' + digits[--count]);
    if (power < 0) to = put_text(to, "e-");
    for (int unit = 100; power < 0 && unit; unit /= 10) *to++ = (uint8_t)('0' + -power / unit % 10);
    return to;
}

/* The next byte that is not white space, or 0 at the end. */
static int peek(Text *text) {
    while (text->at < text->end && *text->at <= ' ') text->at++;
    return text->at < text->end ? *text->at : 0;
}

/* Moves past `expected` if that comes next. */
static int take(Text *text, const char *expected) {
    const uint8_t *const start = text->at;
    for (; *expected && peek(text) == *expected; expected++) text->at++;
    if (*expected) text->at = start;
    return !*expected;
}

/* Moves to the comma or the bracket that ends this value. */
static void skip_value(Text *text) {
    for (int depth = 0, is_quoted = 0; text->at < text->end; text->at++) {
        const int byte = *text->at;
        if (byte == '"') is_quoted = !is_quoted;
        else if (is_quoted) text->at += byte == '\\' && text->at + 1 < text->end;
        else if (byte == '{' || byte == '[') depth++;
        else if (byte == ',' ? depth == 0 : (byte == '}' || byte == ']') && depth-- == 0) return;
    }
}

/* Moves from the start of an object to the value of a key, which is given with its quotes and colon. */
static int find(Text *text, const char *key) {
    if (!take(text, "{")) return 0;
    while (!take(text, key)) {
        skip_value(text);
        if (!take(text, ",")) return 0;
    }
    return 1;
}

static uint32_t take_hex(Text *text) {
    uint32_t code = 0;
    for (int i = 0; i < 4 && text->at < text->end; i++, text->at++)
        code = code * 16 + (*text->at & 15u) + *text->at / 64 * 9u;
    return code;
}

/* Reads a string as UTF-8. Returns 0 if it does not fit in `room` bytes with its final zero, or holds a zero. */
static int take_string(Text *text, char *to, int room) {
    if (!take(text, "\"")) return 0;
    while (text->at < text->end && *text->at != '"') {
        uint32_t code = *text->at++;
        int more = 0;
        if (code == '\\' && text->at < text->end) {
            code = *text->at++;
            if (code == 'u') code = take_hex(text);
            else code = code == 'b' ? 8 : code == 't' ? 9 : code == 'n' ? 10 : code == 'f' ? 12 : code == 'r' ? 13 : code;
            if (code >> 10 == 0x36 && take(text, "\\u")) code = 0x10000 + ((code & 1023) << 10 | (take_hex(text) & 1023));
            more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
        }
        if (!code || (room -= 1 + more) < 1) return 0;
        *to++ = (char)(code >> 6 * more | (more ? 0xff80u >> more & 0xff : 0));
        while (more--) *to++ = (char)(0x80 | (code >> 6 * more & 63));
    }
    *to = 0;
    return take(text, "\"");
}

/* Reads a whole number, or gives one above 2^53. */
static uint64_t take_number(Text *text) {
    uint64_t number = peek(text) >= '0' && peek(text) <= '9' ? 0 : ~(uint64_t)0;
    for (; !(number >> 53) && peek(text) >= '0' && peek(text) <= '9'; text->at++) number = number * 10 + (*text->at & 15u);
    return number;
}
