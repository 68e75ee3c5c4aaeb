// String formatting, array helpers and DOM construction.

// ---- Formatting, consistent with the text of `stowage report` ----

function formatSize(bytes) {
    let unit = 0;
    for (; Math.abs(bytes) >= 1023.95 && unit < 6; unit++)
        bytes /= 1024;
    return unit ? `${bytes.toFixed(1)} ${" KMGTPE"[unit]}iB` : `${Number(bytes.toPrecision(4))} B`;
}

const formatInteger = new Intl.NumberFormat("en-US", {maximumFractionDigits: 0}).format;
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatPosition = (x, byTime) => byTime ? `${Number((x / 1000).toFixed(3))} s` : `step ${formatInteger(x)}`;
const formatDate = ms => `${new Date(ms).toISOString().replace("T", " ").replace(/\..*/, "")} UTC`;

function formatRate(rate, byTime, byCount) {
    const amount = byCount ? `${Number(rate.toPrecision(3))} blocks` : formatSize(rate);
    return `${amount} per ${byTime ? "second" : "step"}`;
}

const formatTotal = entries =>
    `${formatSize(sumBy(entries, entry => entry.bytes))} in ` +
    formatCount(sumBy(entries, entry => entry.count), "block");

// Also escapes line separators and bidirectional formatting characters.
const escapeControls = text => text.replace(/[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g,
                                            code => `\\u${code.charCodeAt(0).toString(16).padStart(4, "0")}`);

const truncateText = (text, maxLength) => text.length > maxLength ? `${text.slice(0, maxLength - 1)}\u2026` : text;
const getBasename = path => path.slice(path.lastIndexOf("/") + 1);
const splitLines = text => text.split("\n").map(line => line.trim()).filter(line => line);
const collator = new Intl.Collator("en", {numeric: true});

const splitTokens = text => text.match(/\w{1,24}\W{0,8}|\W{1,8}/gu) ?? [];

// Shortens `name` to about `maxLength` characters. Keeps its start, its end, and the first token that differs from
// each of `otherNames`, since C++ names often differ only in one template argument.
function abbreviateName(name, otherNames = [], maxLength = 60) {
    if (name.length <= maxLength)
        return name;
    const tokens = splitTokens(name);
    const kept = new Set(otherNames.map(splitTokens).map(other => tokens.findIndex((token, i) => token !== other[i])));
    let length = sumBy([...kept], index => (tokens[index]?.length ?? 0) + 1);
    for (let i = 0; i < tokens.length; i++) {
        const index = i % 2 ? tokens.length - (i + 1) / 2 : i / 2;
        length += kept.has(index) ? 0 : tokens[index].length;
        if (length > maxLength)
            break;
        kept.add(index);
    }
    return tokens.map((token, i) => kept.has(i) ? token : i === 0 || kept.has(i - 1) ? "\u2026" : "").join("");
}

// ---- Arrays ----

// Flattens `items` and removes falsy values, so that `condition && item` is an optional item.
const compactItems = items => items.flat(Infinity).filter(item => item);

// Not Math.max(...numbers), which overflows the call stack for a long array.
const findMax = numbers => numbers.reduce((a, b) => Math.max(a, b), 0);

const sumBy = (items, getValue) => items.reduce((sum, item) => sum + getValue(item), 0);
const getOrInsert = (map, key, value) => (map.has(key) ? map : map.set(key, value)).get(key);
const sortUnique = numbers => [...new Set(numbers)].sort((a, b) => a - b);
const sortByBytes = entries => entries.sort((a, b) => b.bytes - a.bytes);

// Returns the index of the last element of the sorted array `xs` that is at most `x`, or -1.
function findFloorIndex(xs, x) {
    let low = -1;
    for (let high = xs.length - 1; low < high;) {
        const middle = Math.ceil((low + high) / 2);
        [low, high] = xs[middle] <= x ? [middle, high] : [low, middle - 1];
    }
    return low;
}

// ---- Elements ----

// Every string in the page passes through this function and becomes a text node, so a label is never parsed as HTML.
function populateElement(element, attributes, children = []) {
    for (const [name, value] of Object.entries(attributes)) {
        if (name.startsWith("on") || name === "style")
            element[name] = value;
        else
            element.setAttribute(name, value);
    }
    for (const child of compactItems(children))
        element.append(typeof child === "string" ? escapeControls(child) : child);
    return element;
}

const createHtml = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
    populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createMuted = (...children) => createHtml("span", {class: "muted"}, children);
const createSwatch = color => createHtml("span", {class: "swatch", style: `color: ${color}`}, "\u25a0");

const getElement = id => document.getElementById(id);
const setChildren = (element, ...children) => element.replaceChildren(...createHtml("div", {}, children).childNodes);

// The Tab key continues from `element`, which need not be interactive.
const moveFocus = element => element && populateElement(element, {tabindex: -1}).focus();

// Returns false if there are no `children`.
function createSection(id, title, note, ...children) {
    const header = createHtml("header", {}, createHtml("h2", {}, title), createMuted(note));
    return compactItems(children).length > 0 && createHtml("section", {id}, header, children);
}
