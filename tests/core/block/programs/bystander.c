/* A library that does not link Stowage, so that its destructor may run after libstowage's. */
static void (*unload_callback)(void);

void set_unload_callback(void (*function)(void))
{
    unload_callback = function;
}

__attribute__((destructor)) static void run_unload_callback(void)
{
    if (unload_callback)
        unload_callback();
}
