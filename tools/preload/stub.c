/*
 * A library with the shim's soname, which the linker reads instead of the shim. The shim defines cudaMalloc and similar
 * functions, so a linker that read it would conclude that the program does not need cudart.
 */
[[gnu::visibility("default")]] void stowage_all_anchor(void)
{
}
