/* Disables AddressSanitizer's poisoning of the pool, for tests of Stowage's guards and block reuse. */
const char *__asan_default_options(void);

const char *__asan_default_options(void)
{
    return "allow_user_poisoning=0";
}
