// The data that page.c embeds (the JSON of `stowage report`, its messages, and curves), and the state of the view.
// An "entry" is any object of the report that has a name: a live row, a holder, a site or a growing series.

const data = JSON.parse(getElement("data").textContent);
const {report, messages, strings} = data;

const getLabel = entry => entry.label ?? "(many labels)";
const getSite = entry => entry.library ? "the runtime's own" : entry.site ?? "(many sites)";

// ---- Processes ----

// Each process has one segment for each of its starts, earliest first.
function collectProcesses() {
    const files = new Map(report.files.map(file => [`${file.rank} ${file.pid} ${file.host}`, file]));
    const result = [];
    for (const segment of data.segments) {
        if (segment.is_earlier)
            result.at(-1).segments.unshift(segment);
        else
            result.push({...files.get(`${segment.rank} ${segment.pid} ${strings[segment.host]}`), segments: [segment]});
    }
    return result.sort((a, b) => a.rank - b.rank || a.pid - b.pid);
}

const processes = collectProcesses();
const isJob = processes.length > 1;

// The report includes `pid` only if ranks are not unique.
const findProcess = ({rank, pid}) => processes.find(process =>
    process.rank === rank && (pid === undefined || process.segments.some(segment => segment.pid === pid)));

const formatProcess = process => data.has_duplicate_ranks
    ? `${getBasename(process.command.split(" ")[0])} (pid ${process.pid})`
    : `rank ${process.rank}`;
const formatProcessCount = count => `${formatInteger(count)} ${data.has_duplicate_ranks ? "processes" : "ranks"}`;
const formatProcessSuffix = entry => isJob ? ` on ${formatProcess(findProcess(entry))}` : "";

// ---- Curves ----

// The inverse of encode_curve() in curves.c.
function decodeCurve(encoded) {
    const values = [];
    let value = 0;
    for (const item of encoded ? encoded.split(",") : []) {
        const [delta, runLength = 1] = item.split("*").map(Number);
        for (let i = 0; i < runLength; i++)
            values.push(value += delta);
    }
    return values;
}

// Joins the charts of consecutive segments on one axis. In the result, `xs` has the position of each sample, and
// `sumCurves(selectCurves)` adds up the curves that `selectCurves` returns for each chart. Steps that a restart
// repeated come from the later chart.
function createTrack(charts, byTime) {
    const parts = [];
    let end = Infinity;
    for (const chart of byTime ? charts.slice(-1) : charts.toReversed()) {
        const positions = decodeCurve(chart.positions ?? (byTime ? chart.ms : chart.steps));
        const isOnAxis = byTime || chart.positions ? null : decodeCurve(chart.ends_step);
        const columns = [...positions.keys()].filter(i => (!isOnAxis || isOnAxis[i]) && positions[i] < end);
        parts.unshift({chart, columns, xs: columns.map(i => positions[i])});
        end = parts[0].xs[0] ?? end;
    }
    const sumCurves = selectCurves => parts.flatMap(({chart, columns}) => {
        const curves = selectCurves(chart).map(decodeCurve);
        return columns.map(i => sumBy(curves, values => values[i]));
    });
    return {charts: parts.map(part => part.chart), xs: parts.flatMap(part => part.xs), sumCurves};
}

const createProcessTrack = (process, byTime) => createTrack(process.segments.map(segment => segment.chart), byTime);

// Divides the positions of `tracks` into at most `intervalCount` intervals, and selects the start of each. To preserve
// a short spike, also selects the sample that rises most above its track's value at that start, and the next fall.
function selectPositions(tracks, intervalCount) {
    const positions = sortUnique(tracks.flatMap(track => track.xs));
    const stride = Math.ceil(positions.length / intervalCount), starts = positions.filter((_, i) => i % stride === 0);
    const spikes = [];
    for (const {xs, values} of tracks) {
        xs.forEach((x, i) => {
            const interval = findFloorIndex(starts, x);
            const rise = values[i] - (values[findFloorIndex(xs, starts[interval])] ?? 0);
            if (rise > (spikes[interval]?.rise ?? 0)) {
                const length = values.slice(i, i + stride).findIndex(value => value < values[i]);
                spikes[interval] = {rise, xs: [x, xs[i + Math.max(length, 0)]]};
            }
        });
    }
    return sortUnique([...starts, ...spikes.flatMap(spike => spike.xs), ...positions.slice(-1)]);
}

// Resamples one curve for each of `members`, at the positions `xs` or else at those that selectPositions() returns.
// A value is undefined where its process was not running.
function alignCurves(members, byTime, selectCurves, {intervalCount, xs}) {
    const tracks = members.map(process => createProcessTrack(process, byTime))
        .map(track => ({xs: track.xs, values: track.sumCurves(selectCurves)}));
    xs ??= selectPositions(tracks, intervalCount);
    const curves = tracks.map(track =>
        xs.map(x => x <= track.xs.at(-1) ? track.values[findFloorIndex(track.xs, x)] : undefined));
    return {xs, curves};
}

// ---- Growth ----

// In descending order of severity.
const TREND_KINDS = ["growing", "rising", "rose"];

// Resident memory has no label, so its entries get a `description`.
function listGrowingSeries(kind) {
    const addDescription = (series, description) => series && {...series, description};
    const deviceSeries = report.devices.map(({space, untracked, used_scope: scope}) => untracked && {
        ...untracked, space, label: "untracked memory", site: "according to the driver",
        note: scope === "device" && "possibly of another process"});
    return compactItems([report[kind], kind === "growing" && deviceSeries,
                         kind === "growing" && addDescription(report.untracked, "untracked memory"),
                         addDescription(report.resident[kind], "resident memory as a whole")]);
}

const worstSeries = TREND_KINDS.map(listGrowingSeries).find(list => list.length > 0) ?? [];
const worstLabels = worstSeries.slice(0, 50).map(getLabel);
const isJudgedByTime = series => series.bytes_per_step === null;

// ---- The view ----

const view = {
    process: null,            // null selects all processes.
    space: null,              // null selects all spaces.
    byTime: false,
    range: null,              // [from, to] in steps or milliseconds, or null for the entire run. May be infinite.
    search: "",               // In lower case.
    hiddenCurves: new Set(),  // Keys from getCurveKey().
    tables: new Map(),        // By id: the sort order and the number of visible rows.
    callerLists: new Map(),   // By `entry.callers`: the number of visible callers, and the keys of the open stacks.
    flamePaths: new Map(),    // By id: the path to the frame that fills the width of a flame graph.
    isPrinting: false,
};

// Applies `changes` to `view`, and redraws the page.
function updateView(changes = {}) {
    Object.assign(view, changes);
    dispatchEvent(new Event("viewchange"));
}

// A null `ancestor` contains every space.
const isWithinSpace = (space, ancestor) =>
    ancestor === null || space === ancestor || Boolean(space?.startsWith(`${ancestor}/`));
const isSpaceSelected = space => isWithinSpace(space, view.space);
const isRangeReversed = () => view.range?.[0] > view.range?.[1];
const getSelectedProcess = () => isJob ? view.process : processes[0];

// Returns the width available inside a section, in pixels.
const getContentWidth = () => view.isPrinting ? 680 : Math.max(getElement("sections").clientWidth - 34, 240);

// Selects the process in which an allocation first failed or is forecast to fail, and the axis of the worst trend.
// Selects no space, because that would hide entries that the verdicts mention.
function initializeView() {
    const [series] = worstSeries, [failure] = report.refused;
    const forecast = messages.forecasts && report.forecast.find(entry => entry.what !== "node");
    const subject = failure ?? (data.has_duplicate_ranks ? series ?? report.resident : forecast);
    view.process = subject && findProcess(subject) || null;
    view.byTime = series && !failure ? isJudgedByTime(series) : data.segments.every(segment => segment.by_time);
}

// ---- The search ----

const lowerCaseStrings = strings.map(string => string.toLowerCase());

const isMatchingText = text => Boolean(text?.toLowerCase().includes(view.search));
const isMatchingFrame = frame => view.search !== "" && (isMatchingText(frame.name) || isMatchingText(frame.site));
const isMatchingCaller = caller => caller.stack.some(index => lowerCaseStrings[index].includes(view.search));

function isMatchingEntry(entry) {
    const texts = [entry.description, entry.label, entry.site, entry.space, entry.library, entry.runtime, entry.host,
                   entry.held_by, entry.regions?.map(item => item.region), entry.region];
    return !view.search || compactItems(texts).some(isMatchingText) || Boolean(entry.callers?.some(isMatchingCaller));
}

const isEntryVisible = entry => (!entry.space || isSpaceSelected(entry.space)) && isMatchingEntry(entry);
