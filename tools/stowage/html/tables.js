// Views of entries: a name with its callers, sortable tables, and flame graphs.

const INITIAL_CALLER_COUNT = 3;
const EXTRA_CALLER_COUNT = 30;
const INITIAL_ROW_COUNT = 10;
const EXTRA_ROW_COUNT = 200;
const MIN_FRAME_PIXELS = 2;

// ---- Callers ----

// `stack` has two string indices for each frame, innermost first: the function and the site.
function decodeFrames({stack}) {
    const frames = [];
    for (let i = 0; i < stack.length; i += 2)
        frames.push({name: strings[stack[i]], site: strings[stack[i + 1]]});
    return frames;
}

const hasSourceLine = frame => frame.site !== "" && frame.site !== frame.name && !frame.site.includes("+0x");

// Without a source line, the calls in one function cannot be distinguished, so they share a key.
const getFrameKey = frame => hasSourceLine(frame) ? `${frame.name}\n${frame.site}` : frame.name;

// Omits callers with a single frame, which is the site.
function mergeEqualCallers(callers) {
    const merged = new Map();
    for (const caller of callers.filter(({stack}) => stack.length > 2)) {
        const frames = decodeFrames(caller), key = frames.map(getFrameKey).join("\n");
        const {bytes, exact} = merged.get(key) ?? {bytes: 0, exact: true};
        merged.set(key, {...caller, key, frames, bytes: bytes + caller.bytes, exact: exact && caller.exact});
    }
    return sortByBytes([...merged.values()]);
}

// Shows the frames in `outline`, which page.c computed, and two kinds that depend on the view: the first frame that
// matches the search, and the first frame that differs from each of `neighbors`.
function createOutline({frames, outline}, neighbors) {
    const [start] = outline, findFrame = test => frames.findIndex((frame, i) => i >= start && test(frame, i));
    const divergences = neighbors.map(other =>
        findFrame((frame, i) => !other.frames[i] || getFrameKey(frame) !== getFrameKey(other.frames[i])));
    const shown = new Set([...outline, findFrame(isMatchingFrame), ...divergences]);
    return frames.map((frame, i) => shown.has(i) && [
        i === start ? "" : shown.has(i - 1) ? " < " : " < \u2026 < ",
        createHtml(isMatchingFrame(frame) ? "mark" : "span", {},
                   abbreviateName(frame.name, neighbors.map(other => other.frames[i]?.name ?? "")),
                   hasSourceLine(frame) && ` (${getBasename(frame.site)})`)]);
}

function createCallerDetails(caller, neighbors, openKeys) {
    // The "toggle" event is asynchronous, so a redraw could precede it.
    const onclick = () => openKeys.delete(caller.key) || openKeys.add(caller.key);
    const amount = createMuted(!caller.exact && "~", formatSize(caller.bytes), " from ");
    const items = caller.frames.map(({name, site}) =>
        createHtml("li", {}, name, site !== name && createMuted(` ${site}`)));
    return createHtml("details", openKeys.has(caller.key) ? {open: ""} : {},
                      createHtml("summary", {onclick}, amount, createOutline(caller, neighbors)),
                      createHtml("ol", {}, items));
}

// If the search matches some of `allCallers`, lists only those.
function createCallerList(allCallers) {
    const matches = view.search ? allCallers.filter(isMatchingCaller) : [];
    const callers = mergeEqualCallers(matches.length ? matches : allCallers);
    const state = getOrInsert(view.callerLists, allCallers, {count: INITIAL_CALLER_COUNT, openKeys: new Set()});
    const visible = callers.slice(0, state.count);
    const showMore = () => {
        state.count += EXTRA_CALLER_COUNT;
        const replacement = createCallerList(allCallers);
        element.replaceWith(replacement);
        replacement.querySelectorAll("summary")[visible.length].focus();
    };
    const element = createHtml("div", {class: "callers"},
        visible.map((caller, i) =>
            createCallerDetails(caller, visible.slice(Math.max(i - 2, 0), i + 3), state.openKeys)),
        visible.length < callers.length && createHtml("button", {class: "link", onclick: showMore},
            `and ${formatCount(callers.length - visible.length, "other caller")}`));
    return element;
}

// As in the text report, a runtime has no path, nor has a growing series that consists mostly of orphans.
// `path_bytes` is the size of the blocks of one caller in one process, and other callers may have other paths.
function describeRetentionPath({held_by: names, path_bytes: pathBytes, library, most, ...entry}) {
    const isMostlyOrphaned = "gained_bytes" in entry && entry.orphaned_count > 0 && pathBytes <= entry.orphaned_bytes;
    const amount = pathBytes > 0 && pathBytes < most?.bytes ? `at least ${formatSize(pathBytes)} ` : "";
    return names && !library && !isMostlyOrphaned &&
           `${amount}held by ${names.map((name, i) => i === 0 || name === "..." ? name : `"${name}"`).join(" > ")}`;
}

function createNameCell(entry) {
    const regions = entry.regions?.slice(0, 3).map(item => `${formatSize(item.bytes)} in region "${item.region}"`) ??
                    [entry.region && `in region "${entry.region}"`];
    const notes = compactItems([describeRetentionPath(entry), entry.runtime && `held by ${entry.runtime}`,
                                entry.may_be_held_by_main && "perhaps held by main until it returned", entry.note,
                                regions]);
    return [createHtml("b", {}, getLabel(entry)), createMuted(` (${entry.space}) `),
            getSite(entry) !== entry.label && createHtml("code", {}, getSite(entry)),
            notes.length > 0 && createHtml("div", {class: "notes"}, notes.join("; ")),
            entry.callers && createCallerList(entry.callers)];
}

// ---- Tables ----

// A column has a `title`, and `getValue`, by which it is sorted. `createCell` is optional and defaults to `getValue`.
const createTextColumn = (title, key) => ({title, getValue: row => row[key], isText: true});
const createSizeColumn = (title, key) => ({title, getValue: row => row[key], createCell: row => formatSize(row[key])});
const createCountColumn = (title, key) =>
    ({title, getValue: row => row[key], createCell: row => formatInteger(row[key])});

const NAME_COLUMN = {title: "Name", getValue: getLabel, createCell: createNameCell, isText: true};
const AMOUNT_COLUMNS = [createSizeColumn("Size", "bytes"), createCountColumn("Blocks", "count")];

const getColumnClass = column => column.isText ? "text" : "number";

function createHeaderCell(id, state, column, index) {
    const isSorted = state.sortColumn === index;
    const sortTable = () => {
        Object.assign(state, {sortColumn: index, isAscending: isSorted ? !state.isAscending : Boolean(column.isText)});
        updateView();
    };
    const order = !isSorted ? "none" : state.isAscending ? "ascending" : "descending";
    return createHtml("th", {class: getColumnClass(column), "aria-sort": order},
                      createHtml("button", {id: `${id}-sort-${index}`, onclick: sortTable}, column.title));
}

function createBodyCell(column, row) {
    const title = column.isText ? "" : formatInteger(column.getValue(row));
    return createHtml("td", {class: getColumnClass(column), title, "data-column": column.title},
                      (column.createCell ?? column.getValue)(row));
}

// Returns null if no entry is visible. A printed page has every row, except of a table that `isSearchIndex`, which may
// have thousands.
function createTable(id, columns, entries, {isSearchIndex = false} = {}) {
    const rows = entries.filter(isEntryVisible);
    if (rows.length === 0)
        return null;
    const state = getOrInsert(view.tables, id, {rowCount: INITIAL_ROW_COUNT}), sortColumn = columns[state.sortColumn];
    if (sortColumn) {
        const compareValues = sortColumn.isText ? collator.compare : (a, b) => a - b, sign = state.isAscending ? 1 : -1;
        rows.sort((a, b) => sign * compareValues(sortColumn.getValue(a), sortColumn.getValue(b)));
    }
    const visible = view.isPrinting && !isSearchIndex ? rows : rows.slice(0, state.rowCount);
    const showMore = () => {
        state.rowCount += EXTRA_ROW_COUNT;
        updateView();
        moveFocus(getElement(`${id}-rows`).rows[visible.length]);
    };
    const header = createHtml("tr", {}, columns.map((column, i) => createHeaderCell(id, state, column, i)));
    const body = visible.map(row => createHtml("tr", {}, columns.map(column => createBodyCell(column, row))));
    return createHtml("div", {class: "rows", "data-matches": rows.length},
        createHtml("table", {}, createHtml("thead", {}, header), createHtml("tbody", {id: `${id}-rows`}, body)),
        visible.length < rows.length && createHtml("button", {id: `${id}-more`, class: "link", onclick: showMore},
                                                   `and ${formatInteger(rows.length - visible.length)} more`));
}

function createProcessLink(process) {
    const selectProcess = () => {
        updateView({process});
        moveFocus(getElement("timeline") ?? getElement("largest"));
        getElement("timeline")?.scrollIntoView();
    };
    return createHtml("button", {class: "link", onclick: selectProcess}, formatProcess(process));
}

// ---- Flame graphs. The width of a frame is the size allocated under it, and its callees are below it. ----

// Calls of one function from different lines are different nodes.
function buildCallTree(entries) {
    const createNode = frame => ({...frame, bytes: 0, orphanedBytes: 0, children: new Map()});
    const root = createNode({name: "all", site: ""});
    function addStack(entry, frames, bytes, isExact) {
        const path = [{name: entry.space, site: ""}, ...frames.toReversed()];
        if (path.at(-1).name !== getLabel(entry))
            path.push({name: getLabel(entry), site: entry.site ?? ""});
        let node = root;
        root.bytes += bytes;
        for (const frame of path) {
            const key = getFrameKey(frame);
            if (!node.children.has(key))
                node.children.set(key, createNode(frame));
            node = node.children.get(key);
            node.bytes += bytes;
            node.orphanedBytes += entry.isOrphaned ? bytes : 0;
            node.isEstimate ||= !isExact;
        }
    }
    for (const entry of entries) {
        const callers = entry.callers ?? [], remainder = entry.bytes - sumBy(callers, caller => caller.bytes);
        callers.forEach(caller => addStack(entry, decodeFrames(caller), caller.bytes, caller.exact));
        if (remainder > 0)
            addStack(entry, [], remainder, true);
    }
    return root;
}

const describeNode = (node, root) =>
    `${node.name}${hasSourceLine(node) ? ` at ${node.site}` : ""}: ${node.isEstimate ? "~" : ""}` +
    `${formatSize(node.bytes)}, ${(100 * node.bytes / root.bytes).toFixed(1)}%` +
    (node.orphanedBytes > 0 ? `; ${formatSize(node.orphanedBytes)} orphaned` : "");

// Removes outer C++ scopes from `name` until it fits in `pixels`.
function fitFunctionName(name, pixels) {
    while (name.length > pixels / 7 && /^\w+::/.test(name))
        name = name.replace(/^\w+::/, "");
    return name;
}

function computeHue(name) {
    let hash = 0;
    for (let i = 0; i < name.length; i++)
        hash = (hash * 31 + name.charCodeAt(i)) % 997;
    return 170 + hash % 70;
}

// The arrow keys move the focus to the widest callee, to the caller, or to a sibling.
function moveFlameFocus(event) {
    const frame = event.target.parentNode;
    const targets = {ArrowDown: frame.lastChild.firstChild, ArrowUp: frame.parentNode.parentNode,
                     ArrowLeft: frame.previousSibling, ArrowRight: frame.nextSibling};
    if (event.key in targets) {
        event.preventDefault();
        if (targets[event.key]?.className === "frame")
            targets[event.key].firstChild.focus();
    }
}

// Returns null if the visible `entries` have no bytes.
function createFlameGraph(id, entries) {
    const root = buildCallTree(entries.filter(entry => isSpaceSelected(entry.space)));
    if (root.bytes === 0)
        return null;
    const selectedPath = view.flamePaths.get(id) ?? [];
    const detail = createHtml("div", {class: "detail", role: "status"}, describeNode(root, root));

    function createFrameButton(node, path, pixels) {
        const showDetail = () => setChildren(detail, describeNode(node, root));
        const selectFrame = () => {
            view.flamePaths.set(id, path);
            updateView();
            getElement(`${id}-selected`)?.focus();
        };
        const isSelected = path.length === selectedPath.length && path.every((key, i) => key === selectedPath[i]);
        return createHtml("button", {
            ...isSelected && {id: `${id}-selected`},
            class: isMatchingFrame(node) ? "match" : node.orphanedBytes > node.bytes / 2 ? "orphaned" : "",
            tabindex: path.length ? -1 : 0, style: `--hue: ${computeHue(node.name)}`, title: describeNode(node, root),
            onfocus: showDetail, onpointerenter: showDetail, onclick: selectFrame,
        }, pixels > 24 && fitFunctionName(node.name, pixels));
    }

    // An ancestor of the selected frame shows only the child that leads to that frame, at full width.
    function createFrame(node, path, fraction, pixels) {
        const nextKey = selectedPath[path.length], isAncestor = node.children.has(nextKey);
        const children = isAncestor ? [[nextKey, node.children.get(nextKey)]]
                                    : [...node.children].sort((a, b) => b[1].bytes - a[1].bytes);
        const childFrames = children.map(([key, child]) => {
            const childFraction = isAncestor ? 1 : child.bytes / node.bytes, childPixels = childFraction * pixels;
            return childPixels >= MIN_FRAME_PIXELS && createFrame(child, [...path, key], childFraction, childPixels);
        });
        return createHtml("div", {class: "frame", style: `width: ${100 * fraction}%`},
                          createFrameButton(node, path, pixels), createHtml("div", {}, childFrames));
    }

    return createHtml("div", {class: "flame", onkeydown: moveFlameFocus}, detail,
                      createFrame(root, [], 1, getContentWidth()));
}
