#include "properties.h"

#include <ctype.h>
#include <locale.h>
#include <wchar.h>

size_t decode_reference_utf8(const char *text, uint32_t *code)
{
    static locale_t utf8;
    utf8 = utf8 ? utf8 : newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    CHECK(utf8);
    wchar_t wide = 0;
    locale_t before = uselocale(utf8);
    size_t length = mbrtowc(&wide, text, strnlen(text, 4), &(mbstate_t){0});
    uselocale(before);
    *code = (uint32_t)wide;
    return length <= 4 && *code <= 0x10ffff ? length : 0;
}

bool is_terminal_safe(const char *text)
{
    for (size_t length; *text; text += length) {
        uint32_t code;
        length = decode_reference_utf8(text, &code);
        bool control = (code < ' ' && code != '\n') || (code >= 0x7f && code < 0xa0);
        bool layout = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
        if (length == 0 || control || layout)
            return false;
    }
    return true;
}

size_t count_byte(const char *text, char byte)
{
    size_t count = 0;
    for (; *text; text++)
        count += *text == byte;
    return count;
}

char *swap_case_and_pad(const char *text)
{
    char *other;
    CHECK(asprintf(&other, " \t%s \r\n", text) > 0);
    for (char *next = other; *next; next++)
        if (isalpha((unsigned char)*next))
            *next ^= 'a' ^ 'A';
    return other;
}

char *strip_whitespace(const char *text)
{
    text += strspn(text, " \t\n\v\f\r");
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    return strndup(text, length);
}
