// Charts, with their annotations, tooltip and zoom. createChart() takes an object with these properties:
//   id, title
//   height, width               In pixels. `width` is optional.
//   xs, byTime                  The position of each sample. A value holds from its sample until the next.
//   lines                       Each has a `name`, a `color`, and `values` with one element for each position.
//   isStacked, byCount, canZoom Optional flags.
//   markers, limits, forecast   Optional annotations.
//   getCaveat(index)            Optional. Returns why the values of a sample are inexact, or a falsy value.

const COLORS = ["#3b6fb6", "#f0a03c", "#4aa889", "#9a6fc4", "#6ec1e4", "#d98aa9", "#a5b54b", "#a9744f",
                "#2c7f8c", "#e3cd5b"];
const GRAY = "#a3abb8";
const CAPTION_HEIGHT = 16;
const CHARACTER_WIDTH = 6.6;

// A limit or a forecast is drawn to scale only within this multiple of the height or length of the curves.
const MAX_EXTRAPOLATION = 4;

// ---- Axes and shapes ----

// Returns the smallest of 1, 2, 5, 10, 20 and so on that is at least `minInterval`.
function chooseTickInterval(minInterval) {
    const power = 10 ** Math.floor(Math.log10(Math.max(minInterval, 1)));
    return power * [1, 2, 5, 10].find(factor => factor * power >= minInterval);
}

class Plot {
    constructor({width, height, captionCount, from, to, maxValue, byTime, byCount}) {
        const unit = byCount ? 1 : 1024 ** Math.floor(Math.log2(Math.max(maxValue, 1)) / 10);
        const minInterval = maxValue / unit / (height / 45);
        const interval = unit * (unit > 1 && minInterval <= 0.5 ? 0.5 : chooseTickInterval(minInterval));
        const axisMax = Math.max(Math.ceil(maxValue / interval), 1) * interval;
        const top = 10 + captionCount * CAPTION_HEIGHT;
        Object.assign(this, {width, from, to, axisMax, top, bottom: top + height, left: 64, right: width - 24});
        this.svg = createSvg("svg", {viewBox: `0 0 ${width} ${this.bottom + 22}`, "aria-hidden": true});
        this.addValueAxis(interval, byCount);
        this.addPositionAxis(byTime);
    }

    addValueAxis(interval, byCount) {
        for (let value = 0; value <= this.axisMax; value += interval) {
            this.addLine("gridline", this.left, this.scaleY(value), this.right, this.scaleY(value));
            this.addText("", this.left - 6, this.scaleY(value) + 4, "end",
                         byCount ? formatInteger(value) : formatSize(value).replace(".0 ", " "));
        }
    }

    addPositionAxis(byTime) {
        const interval = chooseTickInterval((this.to - this.from) / ((this.right - this.left) / 85));
        const firstTick = Math.ceil(this.from / interval);
        for (let i = 0; i < 40 && (firstTick + i) * interval <= this.to; i++) {
            const position = (firstTick + i) * interval;
            this.addText("", this.scaleX(position), this.bottom + 17, "middle",
                         byTime || i === 0 ? formatPosition(position, byTime) : formatInteger(position));
        }
    }

    scaleX(position) {
        return this.left + (this.right - this.left) * Math.max(position - this.from, 0) / (this.to - this.from);
    }

    scaleY(value) {
        return this.bottom - (this.bottom - this.top) * value / this.axisMax;
    }

    // Converts `clientX` of a pointer event to a position within the visible range.
    getPositionAt(clientX) {
        const box = this.svg.getBoundingClientRect(), x = (clientX - box.left) * this.width / box.width;
        const position = this.from + (this.to - this.from) * (x - this.left) / (this.right - this.left);
        return Math.min(Math.max(position, this.from), this.to);
    }

    addShape(tag, attributes, ...children) {
        return this.svg.appendChild(createSvg(tag, attributes, children));
    }

    addLine(className, x1, y1, x2, y2) {
        return this.addShape("line", {class: className, x1, y1, x2, y2});
    }

    addText(className, x, y, anchor, text) {
        this.addShape("text", {class: className, x, y, "text-anchor": anchor}, text);
    }

    // `values[i]` extends from `edges[i]` to `edges[i + 1]`.
    computeVertices(edges, values) {
        return values.flatMap((value, i) => value === undefined ? [] :
            [edges[i], edges[i + 1]].map(edge => `${this.scaleX(edge).toFixed(1)},${this.scaleY(value).toFixed(1)}`));
    }

    addBand(edges, lower, upper, {color, isDimmed}) {
        const points = [...this.computeVertices(edges, upper), ...this.computeVertices(edges, lower).reverse()];
        this.addShape("polygon", {class: "band", points: points.join(" "), fill: color, opacity: isDimmed ? 0.15 : 1});
    }

    addCurve(edges, values, {color}) {
        const points = this.computeVertices(edges, values).join(" ");
        this.addShape("polyline", {class: "curve", points, stroke: color});
    }
}

// ---- Annotations ----

// `y` is optional. The caption goes in row `row` above the plot.
function addMarker(plot, {x: position, y, text, severity, isClipped}, row) {
    const x = plot.scaleX(Math.min(position, plot.to)), isCaptionOnLeft = x > plot.width / 2;
    const availableWidth = (isCaptionOnLeft ? x : plot.width - x) - 6;
    const isAdjacent = text.length <= Math.floor(availableWidth / CHARACTER_WIDTH);
    if (!isClipped)
        plot.addLine(`marker ${severity}`, x, (row + !isAdjacent) * CAPTION_HEIGHT + 2, x, plot.bottom);
    if (y !== undefined && !isClipped)
        plot.addShape("circle", {class: `marker ${severity}`, cx: x, cy: plot.scaleY(y), r: 4});
    const captionX = isAdjacent ? x + (isCaptionOnLeft ? -5 : 5) : isCaptionOnLeft ? plot.width : 0;
    plot.addText(`caption ${severity}`, captionX, row * CAPTION_HEIGHT + 13, isCaptionOnLeft ? "end" : "start",
                 truncateText(text, Math.floor(plot.width / CHARACTER_WIDTH)));
}

// A limit far above the curves would flatten them, so it gets only a caption.
function addLimit(plot, {y: limit, text}, row) {
    const isInRange = limit <= plot.axisMax, y = isInRange ? plot.scaleY(limit) : plot.top + row * CAPTION_HEIGHT;
    if (isInRange)
        plot.addLine("limit error", plot.left, y, plot.right, y);
    plot.addText("caption error", plot.left + 4, y + 14, "start", isInRange ? text : `\u2191 ${text}`);
}

// Returns a marker for the point where `forecast` reaches its limit, or null. A distant point is clipped.
function createForecastMarker(forecast, xs, byTime) {
    if (!forecast || view.range || xs.length < 2 || (!byTime && forecast.step === null))
        return null;
    const startX = xs.at(-1), startY = forecast.level_bytes, runLength = startX - xs[0];
    const limitX = Math.max(byTime ? startX + 1000 * forecast.seconds : forecast.step, startX);
    const isClipped = limitX - startX > MAX_EXTRAPOLATION * runLength;
    const x = isClipped ? startX + runLength / 2 : limitX, fraction = isClipped ? (x - startX) / (limitX - startX) : 1;
    const position = byTime ? `${formatInteger(limitX / 1000)} s` : formatPosition(limitX);
    return {startX, startY, x, y: startY + (forecast.limit - startY) * fraction, severity: "error", isClipped,
            text: `forecast: full at about ${position}${isClipped ? " \u2192" : ""}`};
}

// ---- The tooltip and zoom ----

const abbreviateCurveName = (chart, name) => abbreviateName(name, chart.lines.map(line => line.name));

function createTooltipContent(chart, lines, index) {
    const caveat = chart.getCaveat?.(index);
    const createRow = (swatch, name, value, isInexact) => createHtml("tr", {},
        createHtml("td", {}, swatch, abbreviateCurveName(chart, name)),
        !chart.byCount && createHtml("td", {class: "number muted", "data-prefix": isInexact ? "~" : ""},
                                     formatSize(value)),
        createHtml("td", {class: "number"}, isInexact && "~",
                   chart.byCount ? formatCount(value, "block") : `${formatInteger(value)} B`));
    const rows = lines
        .filter(line => chart.isStacked ? line.values[index] > 0 : line.values[index] !== undefined)
        .map(line => createRow(createSwatch(line.color), line.getNameAt?.(index) ?? line.name, line.values[index],
                               line.isPartial || caveat));
    const total = chart.isStacked && chart.lines.length > 1 &&
                  createRow("", "total", sumBy(chart.lines, line => line.values[index]), caveat);
    return [createHtml("b", {}, formatPosition(chart.xs[index], chart.byTime)),
            createHtml("table", {}, chart.isStacked ? rows.reverse() : rows, total), createMuted(caveat)];
}

function zoomToRange(from, to) {
    const range = [Math.max(Math.round(from), 0), Math.round(to)];
    if (range[0] < range[1])
        updateView({range});
}

// Scales the visible range by `factor` around the position `center`.
function zoomByFactor(plot, xs, center, factor) {
    const from = center - (center - plot.from) * factor, to = center + (plot.to - center) * factor;
    const margin = factor > 1 ? 1 : 0;
    if (factor > 1 && from <= xs[0] && to >= xs.at(-1))
        updateView({range: null});
    else
        zoomToRange(Math.max(from - margin, xs[0]), Math.min(to + margin, xs.at(-1)));
}

function addPointerHandlers(element, chart, plot, moveCursor) {
    const selection = plot.addShape("rect", {class: "selection", y: plot.top, height: plot.bottom - plot.top});
    let dragStart = null;
    element.onpointermove = event => {
        const position = plot.getPositionAt(event.clientX);
        moveCursor(findFloorIndex(chart.xs, Math.round(position)));
        const [startX, endX] = [plot.scaleX(dragStart ?? position), plot.scaleX(position)];
        populateElement(selection, {x: Math.min(startX, endX), width: Math.abs(startX - endX)});
    };
    element.onpointerdown = event => {
        dragStart = chart.canZoom && event.button === 0 ? plot.getPositionAt(event.clientX) : null;
        element.setPointerCapture(event.pointerId);
    };
    element.onlostpointercapture = () => { dragStart = null; };
    element.onpointerup = event => {
        const dragEnd = plot.getPositionAt(event.clientX);
        if (dragStart !== null && Math.abs(plot.scaleX(dragEnd) - plot.scaleX(dragStart)) > 5)
            zoomToRange(Math.min(dragStart, dragEnd), Math.max(dragStart, dragEnd));
    };
}

// The chart id and position of the cursor, so that the cursor stays in place when a zoom redraws the chart.
let lastCursor = {};

// Wraps `plot` in an element that shows a tooltip. `first` and `last` are the indices of the visible samples.
function createInteractivePlot(chart, plot, lines, first, last) {
    const {xs, id} = chart, hiddenX = -9;
    const tooltip = createHtml("div", {class: "tooltip", role: "status", hidden: ""});
    const cursor = plot.addLine("cursor", hiddenX, plot.top, hiddenX, plot.bottom);
    const element = createHtml("div", {id, class: "plot", tabindex: 0, role: "application",
                                       "aria-label": `${chart.title}. Arrow keys read its values.`}, plot.svg, tooltip);
    let index = last;

    function moveCursor(requestedIndex) {
        index = Math.min(Math.max(requestedIndex, first), last);
        lastCursor = {id, x: xs[index]};
        const x = plot.scaleX(xs[index]), percent = 100 * x / plot.width;
        populateElement(cursor, {x1: x, x2: x});
        tooltip.style = percent < 50 ? `--left: ${percent + 2}%` : `--right: ${102 - percent}%`;
        tooltip.hidden = false;
        setChildren(tooltip, createTooltipContent(chart, lines, index));
    }

    const pageSize = Math.ceil((last - first) / 10), zoomIn = () => zoomByFactor(plot, xs, xs[index], 0.5);
    const keyActions = {
        ArrowLeft: () => moveCursor(index - 1), ArrowRight: () => moveCursor(index + 1),
        PageUp: () => moveCursor(index - pageSize), PageDown: () => moveCursor(index + pageSize),
        Home: () => moveCursor(first), End: () => moveCursor(last),
        ...chart.canZoom && {"+": zoomIn, "=": zoomIn, "-": () => zoomByFactor(plot, xs, xs[index], 2),
                             "0": () => updateView({range: null})},
    };
    element.onkeydown = event => {
        if (keyActions[event.key] && !event.ctrlKey && !event.metaKey && !event.altKey) {
            event.preventDefault();
            keyActions[event.key]();
        }
    };
    element.onfocus = () => moveCursor(lastCursor.id === id ? findFloorIndex(xs, lastCursor.x) : last);
    element.onblur = element.onpointerleave = () => {
        tooltip.hidden = true;
        populateElement(cursor, {x1: hiddenX, x2: hiddenX});
    };
    addPointerHandlers(element, chart, plot, moveCursor);
    return element;
}

// ---- The chart ----

// Returns the index of the largest sample in each pixel column, so that stacked values come from a single sample.
// A tie goes to a sample that differs from the previous column: otherwise alternating buffers would look like phases.
function downsampleToPixels(plot, xs, lines, heights, first, last) {
    const indices = [], isChanged = i => lines.some(line => line.values[i] !== line.values[indices.at(-2)]);
    for (let i = first, previousPixel = null; i <= last; i++) {
        const pixel = Math.floor(plot.scaleX(xs[i]));
        if (pixel !== previousPixel || i === last)
            indices.push(i);
        else if (heights[i] > heights[indices.at(-1)] || (heights[i] === heights[indices.at(-1)] && isChanged(i)))
            indices[indices.length - 1] = i;
        previousPixel = pixel;
    }
    return indices;
}

function drawLines(plot, {xs, isStacked}, lines, indices) {
    const edges = [...indices.map(i => xs[i]), Math.min(xs[indices.at(-1) + 1] ?? xs.at(-1) + 1, plot.to)];
    let lower = indices.map(() => 0);
    for (const line of isStacked ? lines : lines.toReversed()) {
        const values = indices.map(i => line.values[i]);
        if (isStacked) {
            const upper = lower.map((base, i) => base + values[i]);
            plot.addBand(edges, lower, upper, line);
            lower = upper;
        } else {
            plot.addCurve(edges, values, line);
        }
    }
}

const getCurveKey = (chart, line) => `${chart.id} ${line.name}`;

function createLegend(chart) {
    return createHtml("div", {class: "legend"}, chart.lines.map((line, i) => {
        const key = getCurveKey(chart, line), isVisible = !view.hiddenCurves.has(key);
        const toggleCurve = () => {
            if (!view.hiddenCurves.delete(key))
                view.hiddenCurves.add(key);
            updateView();
        };
        const attributes = {id: `${chart.id}-${i}`, "aria-pressed": isVisible, title: line.name, onclick: toggleCurve};
        return createHtml("button", attributes, createSwatch(line.color), abbreviateCurveName(chart, line.name));
    }));
}

// Returns null if `chart` has no samples.
function createChart(chart) {
    const {xs, byTime, limits = []} = chart, range = chart.canZoom && !isRangeReversed() && view.range;
    if (xs.length === 0)
        return null;
    const forecast = createForecastMarker(chart.forecast, xs, byTime);
    const [from, end] = range ? [Math.max(range[0], xs[0]), Math.min(range[1], xs.at(-1))]
                              : [xs[0], Math.max(xs.at(-1), forecast?.x ?? 0)];
    const first = Math.max(findFloorIndex(xs, from), 0), last = findFloorIndex(xs, end);
    if (from > end)
        return createMuted("There are no samples in this range.");

    const lines = chart.lines.filter(line => !view.hiddenCurves.has(getCurveKey(chart, line)));
    const heights = xs.map((_, i) => chart.isStacked ? sumBy(lines, line => line.values[i])
                                                     : findMax(lines.map(line => line.values[i] ?? 0)));
    const markers = compactItems([chart.markers?.filter(({x}) => !range || (x >= from && x <= end)), forecast]);
    const dataMax = findMax([...heights.slice(first, last + 1), ...markers.map(marker => marker.y ?? 0)]);
    const maxValue = findMax([dataMax, ...limits.map(({y}) => y).filter(y => y <= MAX_EXTRAPOLATION * dataMax)]);
    const width = chart.width ?? getContentWidth();
    const plot = new Plot({...chart, width, captionCount: markers.length, from, to: end + 1, maxValue});
    drawLines(plot, chart, lines, downsampleToPixels(plot, xs, lines, heights, first, last));
    if (forecast) {
        plot.addLine("forecast error", plot.scaleX(forecast.startX), plot.scaleY(forecast.startY),
                     plot.scaleX(forecast.x), plot.scaleY(forecast.y));
    }
    limits.forEach((limit, row) => addLimit(plot, limit, row));
    markers.forEach((marker, row) => addMarker(plot, marker, row));
    return [createInteractivePlot(chart, plot, lines, first, last), chart.canZoom && createLegend(chart)];
}
