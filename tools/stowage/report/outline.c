/*
 * Reduces call stacks to outlines, and prints the callers under a row of the text report. Callers with equal outlines
 * are merged, first by the outer part of the stack and then, within each such cluster, by the inner part. If a cluster
 * has only one inner outline, both outlines are printed on one line.
 */
#include "format/site.h"
#include "report/job_report.h"

constexpr size_t NEAREST_FRAME_COUNT = 3;
constexpr size_t MAX_LISTED_REGIONS = 3;

constexpr size_t LINE_WIDTH = 120;
constexpr int AMOUNT_WIDTH = 31;
constexpr size_t MAX_FUNCTION_LENGTH = 48; /* A longer name loses its template arguments. */

/* A row with a smaller fraction of its section gets at most two lines of callers. */
constexpr double LARGE_ROW_FRACTION = 0.1;

/* The minimum fraction of a row that a caller needs for a line, in a large row and in a small row. */
constexpr double MIN_LINE_FRACTION = 0.01;
constexpr double MIN_MAJOR_LINE_FRACTION = 0.25;

/* The same for a runtime, whose initialization has no callers and often far exceeds the blocks that do. */
constexpr double MIN_RUNTIME_LINE_FRACTION = 0.1;

/* The frames from `first` up to `end`. */
struct frame_range {
    size_t first, end;
};

/* A table item: the callers whose outlines print identically. */
struct cluster {
    UT_hash_handle hh;
    struct printed_frame {
        const char *function, *site; /* `site` is NULL if the frame has no source line. */
    } key[MAX_OUTLINE_LENGTH];
    struct outline outline; /* Of the first member. */
    struct amount amount;
    bool is_estimate;
    const struct caller **members;
    size_t member_count;
};

struct caller_printer {
    FILE *out;
    struct arena arena;
    const struct name *name;
    size_t max_lines;    /* In each list. */
    double min_fraction; /* Of the total of a list, for any line but the first. */
    bool is_large_row;
};

/* The state of a line of frames, which may wrap. */
struct frame_line {
    int margin, column;
    size_t frame_count;
    bool is_after_gap;
};

/* ---- Outlines ---- */

/* Returns the index of the library function that the executable called, or 0 if there is none. */
static size_t find_library_entry(const struct call_stack *stack)
{
    for (size_t i = 0; i < stack->length; i++)
        if (stack->frames[i]->is_in_executable && !stack->frames[i]->is_internal)
            return i > 0 ? i - 1 : 0;
    return 0;
}

/* Returns whether frame `site_index` is a call from the executable into a library. The inner part then precedes it. */
static bool is_library_call(const struct call_stack *stack, size_t site_index)
{
    return site_index < stack->length && stack->frames[site_index]->is_in_executable &&
           !stack->frames[0]->is_in_executable;
}

/* Excludes the site, which the row already shows, and any wrappers that the site calls. */
static struct frame_range get_frame_range(const struct call_stack *stack, const struct name *name, enum stack_part part)
{
    size_t site_index = find_site_frame(stack, name), first = site_index < stack->length ? site_index + 1 : 0;
    if (part == STACK_INNER && is_library_call(stack, site_index))
        return (struct frame_range){0, find_library_entry(stack) + 1};
    size_t entry = max_u64(find_library_entry(stack), first);
    return part == STACK_INNER ? (struct frame_range){first, entry} : (struct frame_range){entry, stack->length};
}

static bool has_source_line(const struct stack_frame *frame)
{
    return frame->site != frame->function && !strstr(frame->site, "+0x");
}

/* A call from one module into another is shown because, in a user's library, it is usually the line to examine. */
static bool is_at_module_boundary(const struct call_stack *stack, struct frame_range range, size_t index)
{
    const struct stack_frame *const *frame = &stack->frames[index];
    return (index > 0 && !frame[-1]->is_internal && frame[-1]->module != frame[0]->module &&
            has_source_line(frame[0])) ||
           (index + 1 < range.end && frame[1]->module != frame[0]->module && has_source_line(frame[1]));
}

/* Selects the nearest frames, the frames where `caller` diverges from other callers, and those at module boundaries. */
struct outline compute_outline(const struct caller *caller, const struct name *name, enum stack_part part)
{
    struct outline outline = {.stack = caller->stack};
    struct frame_range range = get_frame_range(caller->stack, name, part);
    bool is_selected = false;
    for (size_t i = range.first; i < range.end && outline.length < MAX_OUTLINE_LENGTH; i++) {
        is_selected |= i == caller->divergence.first || i == caller->divergence.from_most_frequent ||
                       outline.length < NEAREST_FRAME_COUNT;
        /* An internal frame is never shown, so its selection passes to the next frame. */
        if (caller->stack->frames[i]->is_internal)
            continue;
        if (is_selected || is_at_module_boundary(caller->stack, range, i))
            outline.frame_indices[outline.length++] = i;
        else
            outline.is_after_gap[outline.length] = true;
        is_selected = false;
    }
    return outline;
}

/* ---- Clusters ---- */

static int compare_clusters(const void *first, const void *second)
{
    return compare_u64(((const struct cluster *)second)->amount.bytes, ((const struct cluster *)first)->amount.bytes);
}

static struct cluster *get_cluster(struct arena *arena, struct cluster **clusters, const struct outline *outline)
{
    struct printed_frame key[MAX_OUTLINE_LENGTH] = {};
    for (size_t i = 0; i < outline->length; i++) {
        const struct stack_frame *frame = outline->stack->frames[outline->frame_indices[i]];
        key[i] = (struct printed_frame){frame->function, has_source_line(frame) ? frame->site : NULL};
    }
    struct cluster *cluster = GET_BY_KEY(arena, *clusters, key);
    if (cluster->member_count == 0)
        cluster->outline = *outline;
    return cluster;
}

/*
 * Divides the members of `parent` by the outline of `part`. The clusters are exact if no outline extends past the
 * prefix of a sampled stack, because each sample is then in one cluster with all the blocks that it represents.
 */
static struct cluster *split_cluster(struct caller_printer *printer, const struct cluster *parent, enum stack_part part)
{
    struct cluster *clusters = NULL;
    bool depends_on_sampling = parent->is_estimate;
    for (size_t i = 0; i < parent->member_count; i++) {
        const struct caller *caller = parent->members[i];
        struct outline outline = compute_outline(caller, printer->name, part);
        struct cluster *cluster = get_cluster(&printer->arena, &clusters, &outline);
        add_amount(&cluster->amount, caller->amount);
        cluster->is_estimate |= caller->is_estimate;
        depends_on_sampling |= caller->is_estimate && outline.length > 0 &&
                               outline.frame_indices[outline.length - 1] >= caller->exact_length;
        APPEND_IN(&printer->arena, cluster->members, cluster->member_count, caller);
    }
    FOR_EACH (struct cluster, cluster, clusters)
        cluster->is_estimate &= depends_on_sampling;
    sort_items(&clusters, compare_clusters);
    return clusters;
}

/* ---- Printing ---- */

/* Returns the number of columns printed. */
static int print_indented_amount(FILE *out, int indent, struct amount amount, bool is_estimate)
{
    char size[sizeof(struct short_string) + 1];
    snprintf(size, sizeof size, "%s%s", is_estimate ? "~" : "", format_size((double)amount.bytes).text);
    return fprintf(out, "%*s in %-14s ", indent + 12, size, format_count(amount.count, "block").text);
}

/* Returns "b::c" for the function "a::b::c" if `label` is in the scope "a" too. */
static const char *strip_common_scope(const char *function, const char *label)
{
    size_t length = strcspn(function, ":<( ");
    const char *rest = function + length;
    bool is_common =
        label && strncmp(rest, "::", 2) == 0 && strstr(rest + 2, "::") && strncmp(function, label, length + 2) == 0;
    return is_common ? rest + 2 : function;
}

static void print_frame(const struct caller_printer *printer, struct frame_line *line, struct printed_frame frame)
{
    FILE *out = printer->out;
    char stripped[2 * MAX_FUNCTION_LENGTH];
    const char *function = strip_common_scope(frame.function, printer->name->label);
    if (strlen(function) > MAX_FUNCTION_LENGTH) {
        strip_template_arguments(function, stripped, sizeof stripped);
        function = stripped;
    }
    const char *separator = line->frame_count == 0 ? " " : line->is_after_gap ? " < ... < " : " < ";
    size_t width = strlen(separator) + strlen(function) + (frame.site ? strlen(basename(frame.site)) + 3 : 0);
    if (line->frame_count++ > 0 && (size_t)line->column + width > LINE_WIDTH)
        line->column = fprintf(out, "\n%*s", line->margin + 1, "") - 1;
    fputs(separator, out);
    print_escaped(out, function, "");
    if (frame.site) {
        fputs(" (", out);
        print_escaped(out, basename(frame.site), "");
        fputc(')', out);
    }
    line->column += (int)min_u64(width, LINE_WIDTH);
}

static void print_outline(const struct caller_printer *printer, struct frame_line *line, const struct cluster *cluster)
{
    for (size_t i = 0; i < cluster->outline.length; i++) {
        line->is_after_gap |= cluster->outline.is_after_gap[i];
        print_frame(printer, line, cluster->key[i]);
        line->is_after_gap = false;
    }
    line->is_after_gap = cluster->outline.is_after_gap[cluster->outline.length];
}

/* `inner` may be NULL. If `is_entire_row` is true, an exact amount is omitted, since it equals that of the row. */
static void print_cluster(const struct caller_printer *printer, int indent, const struct cluster *cluster,
                          const struct cluster *inner, bool is_entire_row, const char *preposition)
{
    bool is_estimate = cluster->is_estimate || (inner && inner->is_estimate);
    struct frame_line line = {};
    line.margin = is_entire_row && !is_estimate
                      ? fprintf(printer->out, "%*s", indent + AMOUNT_WIDTH, "")
                      : print_indented_amount(printer->out, indent, cluster->amount, is_estimate);
    bool is_empty = cluster->outline.length == 0 && (!inner || inner->outline.length == 0);
    line.column = line.margin + fprintf(printer->out, "%s", is_empty ? "directly" : preposition);
    if (inner)
        print_outline(printer, &line, inner);
    print_outline(printer, &line, cluster);
    fputs(is_estimate ? ", estimated\n" : "\n", printer->out);
}

static double compute_fraction(struct amount part, struct amount total)
{
    if (total.bytes > 0)
        return (double)part.bytes / (double)total.bytes;
    return total.count > 0 ? (double)part.count / (double)total.count : 0;
}

/* Prints the sum of the clusters from `first` on, unless it is a negligible part of `parent`. */
static void print_remainder(const struct caller_printer *printer, int indent, const struct cluster *first,
                            const struct cluster *parent, const char *description)
{
    struct amount remainder = {};
    bool is_estimate = false;
    FOR_EACH (const struct cluster, cluster, first) {
        add_amount(&remainder, cluster->amount);
        is_estimate |= cluster->is_estimate;
    }
    if (!first || !printer->is_large_row || compute_fraction(remainder, parent->amount) < printer->min_fraction)
        return;
    print_indented_amount(printer->out, indent, remainder, is_estimate);
    fprintf(printer->out, "%s\n", description);
}

static void print_inner_clusters(const struct caller_printer *printer, const struct cluster *parent,
                                 const struct cluster *cluster)
{
    size_t max_lines = max_u64(printer->max_lines * 2 / 3, 1);
    for (size_t line_count = 0; cluster && line_count < max_lines; line_count++, cluster = cluster->hh.next) {
        if (line_count > 0 && compute_fraction(cluster->amount, parent->amount) < 5 * printer->min_fraction)
            break;
        print_cluster(printer, 4, cluster, NULL, false, "through");
    }
    print_remainder(printer, 4, cluster, parent, "in other ways");
}

/* An outline that consists of offsets is of little use, so it counts only in a large row. */
static bool is_informative(const struct caller_printer *printer, const struct cluster *cluster)
{
    for (size_t i = 0; i < cluster->outline.length; i++)
        if (printer->is_large_row || !strstr(cluster->key[i].function, "+0x"))
            return true;
    return false;
}

static void print_outer_cluster(struct caller_printer *printer, const struct cluster *root,
                                const struct cluster *cluster)
{
    const struct cluster *inner_clusters = split_cluster(printer, cluster, STACK_INNER);
    const struct call_stack *stack = cluster->members[0]->stack;
    bool are_callees =
        inner_clusters->outline.length > 0 && is_library_call(stack, find_site_frame(stack, printer->name));
    const struct cluster *inline_inner = inner_clusters->hh.next || are_callees ? NULL : inner_clusters;
    bool is_entire_row = cluster->amount.count == root->amount.count && cluster->member_count == root->member_count;
    if (!is_entire_row || is_informative(printer, cluster) || (inline_inner && is_informative(printer, inline_inner)))
        print_cluster(printer, 2, cluster, inline_inner, is_entire_row, "from");
    if (!inline_inner && (printer->is_large_row || !are_callees) &&
        compute_fraction(cluster->amount, root->amount) >= MIN_MAJOR_LINE_FRACTION)
        print_inner_clusters(printer, cluster, inner_clusters);
}

static void print_outer_clusters(struct caller_printer *printer, const struct cluster *root)
{
    const struct cluster *cluster = split_cluster(printer, root, STACK_OUTER);
    size_t line_count = 0;
    for (; cluster && line_count < printer->max_lines; line_count++, cluster = cluster->hh.next) {
        if ((line_count > 0 || printer->name->library) &&
            compute_fraction(cluster->amount, root->amount) < printer->min_fraction)
            break;
        print_outer_cluster(printer, root, cluster);
    }
    if (line_count > 0)
        print_remainder(printer, 2, cluster, root, "from other callers");
}

void print_callers(FILE *out, const struct callers *callers, const struct name *name, struct amount amount,
                   double fraction, bool show_all)
{
    struct caller_printer printer = {out, .name = name, .is_large_row = show_all || fraction >= LARGE_ROW_FRACTION};
    printer.max_lines = show_all ? 30 : printer.is_large_row ? 5 : 2;
    printer.min_fraction = show_all ? 0 : printer.is_large_row ? MIN_LINE_FRACTION : MIN_MAJOR_LINE_FRACTION;
    struct cluster root = {};
    FOR_EACH (const struct caller, caller, callers->stacks) {
        add_amount(&root.amount, caller->amount);
        APPEND_IN(&printer.arena, root.members, root.member_count, caller);
    }
    if (name->library && amount.bytes > root.amount.bytes) {
        root.amount = amount;
        if (!show_all && printer.is_large_row)
            printer.min_fraction = MIN_RUNTIME_LINE_FRACTION;
    }
    print_outer_clusters(&printer, &root);
    free_arena(&printer.arena);
}

void print_regions(FILE *out, const struct callers *callers, bool show_all)
{
    size_t line_count = 0;
    struct amount remainder = {};
    FOR_EACH (const struct named_amount, region, callers->regions) {
        if (!show_all && line_count++ >= MAX_LISTED_REGIONS) {
            add_amount(&remainder, region->amount);
            continue;
        }
        print_indented_amount(out, 2, region->amount, false);
        fputs("in region \"", out);
        print_escaped(out, region->name.label, "");
        fputs("\"\n", out);
    }
    if (remainder.count > 0) {
        print_indented_amount(out, 2, remainder, false);
        fputs("in other regions\n", out);
    }
}
