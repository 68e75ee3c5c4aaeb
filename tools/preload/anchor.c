/*
 * Linked into every program that uses stowage::all, to keep its dependency on the shim. With --as-needed a linker drops
 * a library that nothing references, and with --gc-sections it drops unused references too. It keeps every constructor.
 */
void stowage_all_anchor(void);

[[gnu::constructor]] static void reference_shim(void)
{
    stowage_all_anchor();
}
