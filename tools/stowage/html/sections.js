// The sections of the page. Each create...Section function returns a falsy value if it has nothing to show.

const MAX_MARKERS_PER_KIND = 3;
const MAX_GROWTH_CARDS = 6;
const RANK_COLUMN = {title: "Rank", getValue: row => row.rank, createCell: row => createProcessLink(findProcess(row))};

// ---- Allocation failures ----

// `report.refused` is in order of time. A process without a failure comes last.
const failedProcesses = report.refused.map(findProcess);
const getFailureOrder = process => failedProcesses.indexOf(process) + 1 || failedProcesses.length + 1;

function createFailureSection() {
    const columns = compactItems([
        NAME_COLUMN, createSizeColumn("Size", "bytes"), createCountColumn("Step", "step"),
        {title: "Refused by", isText: true, getValue: failure => failure.over_limit ? "a limit" : "the system"},
        isJob && RANK_COLUMN]);
    return createSection("refused", "Out of memory", "The last failed allocation of each process, earliest first.",
                         createTable("refused", columns, report.refused));
}

// ---- The timeline: memory by label, for one process or summed over all ----

// In this part, `scope` is the space that a chart shows, with its child spaces, or null for all spaces.

const selectSpaceTotals = (chart, scope = view.space) =>
    chart.spaces.filter(([space]) => isWithinSpace(strings[space], scope)).map(([, curve]) => curve);

// Returns one band for each of the largest labels in `track`, and one for the rest of `totals`.
function createLabelBands(track, totals, scope) {
    const labels = new Map(), matchingSites = view.search && data.sites.filter(isMatchingEntry);
    for (const [space, label, , isPartial] of track.charts.flatMap(chart => chart.labels)) {
        if (isWithinSpace(strings[space], scope))
            labels.set(`${space} ${label}`, {space, label, isPartial});
    }
    const largest = [...labels.values()].slice(0, COLORS.length);
    const hasSeveralSpaces = new Set(largest.map(({space}) => space)).size > 1;
    const bands = largest.map(({space, label, isPartial}, i) => ({
        name: getLabel({label: strings[label]}) + (hasSeveralSpaces ? ` (${strings[space]})` : ""),
        color: COLORS[i],
        isPartial,
        isDimmed: matchingSites &&
                  !matchingSites.some(site => site.label === strings[label] && site.space === strings[space]),
        values: track.sumCurves(chart =>
            chart.labels.filter(band => band[0] === space && band[1] === label).map(band => band[2])),
    })).filter(band => band.values.some(bytes => bytes > 0));
    const remainder = totals.map((total, i) => total - sumBy(bands, band => band.values[i]));
    if (remainder.some(bytes => bytes > 0))
        bands.push({name: "all others", color: GRAY, values: remainder, isDimmed: matchingSites});
    return bands;
}

// The time axis shows only the last segment of each process.
const listVisibleSegments = members => members.flatMap(process =>
    process.segments.slice(view.byTime ? -1 : 0).map(segment => ({process, segment})));

// Returns the highest peak of each space in `scope` among `members`.
function findHighestPeaks(members, scope) {
    const peaks = new Map();
    for (const {process, segment} of listVisibleSegments(members)) {
        for (const peak of segment.peaks.filter(({space}) => isWithinSpace(strings[space], scope))) {
            if (!peaks.has(peak.space) || peak.bytes > peaks.get(peak.space).bytes)
                peaks.set(peak.space, {...peak, space: strings[peak.space], process});
        }
    }
    return sortByBytes([...peaks.values()]);
}

// The peak of a space includes its child spaces, so those are omitted.
const removeNestedPeaks = peaks =>
    peaks.filter(peak => !peaks.some(other => other !== peak && isWithinSpace(peak.space, other.space)));

// In a sum over processes, the peak of one process gets a height only if it exceeds `getTotalAt` its position.
function createTimelineMarkers(members, scope, getTotalAt) {
    const peaks = findHighestPeaks(members, scope), isWide = getContentWidth() > 600;
    const getPosition = event => view.byTime ? event.ms : event.step;
    const formatOwner = process => getSelectedProcess() ? "" : ` on ${formatProcess(process)}`;
    const peakMarkers = removeNestedPeaks(peaks).filter(peak => getPosition(peak) !== undefined).map(peak => ({
        x: getPosition(peak), severity: "",
        y: getSelectedProcess() || peak.bytes > getTotalAt(getPosition(peak)) ? peak.bytes : undefined,
        text: `peak of ${peak.space}${formatOwner(peak.process)}: ${formatSize(peak.bytes)}`}));
    const failureMarkers = listVisibleSegments(members)
        .filter(({segment: {failure}}) => failure && isWithinSpace(failure.space, scope))
        .sort((a, b) => getFailureOrder(a.process) - getFailureOrder(b.process))
        .map(({process, segment: {failure}}) => ({
            x: getPosition(failure), severity: "error",
            text: `${formatSize(failure.bytes)} refused${formatOwner(process)} ` +
                  `for ${abbreviateName(getLabel(failure))}`}));
    const onsetMarkers = report.growing.slice(0, 50)
        .filter(series => isWithinSpace(series.space, scope) && isMatchingEntry(series))
        .filter(series => members.includes(findProcess(series)))
        .map(series => ({
            x: view.byTime ? 1000 * series.since_seconds : series.since_step, severity: "error",
            text: abbreviateName(getLabel(series), worstLabels, isWide ? 40 : 30) +
                  `${series.site && isWide ? ` (${getBasename(series.site)})` : ""} starts to grow`}));
    const restartMarkers = view.byTime || !getSelectedProcess() ? [] : members[0].segments.slice(1)
        .map(segment => ({x: decodeCurve(segment.chart.steps)[0] ?? 0, severity: "", text: "restart"}));
    return [failureMarkers, peakMarkers, onsetMarkers, restartMarkers]
        .flatMap(markers => markers.slice(0, MAX_MARKERS_PER_KIND));
}

// Says how the axis is aligned, and which samples it lacks.
function describeAxis(members, track) {
    const includedCount = sumBy(track.charts, chart => chart.positions ? 0 : decodeCurve(chart.ms).length);
    const sampleCount = sumBy(track.charts, chart => chart.samples ?? 0);
    const stepCount = view.byTime ? 0 : track.xs.at(-1) - track.xs[0] + 1;
    const alignment = !view.byTime ? "As steps ended."
                    : members.some(process => process.restarts) ? "Since the last restart."
                    : members.length > 1 && "Each from its own start.";
    const omissions = includedCount < sampleCount
        ? `The page has ${formatInteger(includedCount)} of its ${formatInteger(sampleCount)} samples.`
        : track.xs.length < stepCount && `Only ${formatInteger(track.xs.length)} have a sample.`;
    return compactItems([alignment, omissions]).join(" ");
}

// `limitedPeaks` has the spaces whose limit applies to the total of the chart.
function createTimelineChart(track, members, scope, limitedPeaks, options) {
    const [rankCounts, exactCounts] = ["ranks", "exact"]
        .map(key => getSelectedProcess() ? [] : track.sumCurves(chart => [chart[key]]));
    const totals = track.sumCurves(chart => selectSpaceTotals(chart, scope));
    return createChart({
        ...options, xs: track.xs, byTime: view.byTime, isStacked: true, canZoom: true,
        lines: createLabelBands(track, totals, scope),
        markers: createTimelineMarkers(members, scope, x => totals[findFloorIndex(track.xs, x)] ?? 0),
        limits: limitedPeaks.map(peak => ({y: peak.limit, text: `limit of ${peak.space}: ${formatSize(peak.limit)}`})),
        forecast: messages.forecasts && report.forecast.find(({what, rank}) =>
            limitedPeaks.some(peak => peak.space === what) && rank === members[0].rank &&
            (!data.has_duplicate_ranks || members[0].growing > 0)),
        getCaveat: i => exactCounts[i] < rankCounts[i] &&
            `${formatInteger(rankCounts[i] - exactCounts[i])} of ${formatInteger(rankCounts[i])} ` +
            "contribute an earlier sample.",
    });
}

// A limit that covers only a part of the total gets a separate chart, since the total may exceed that limit.
function createTimelineSection() {
    const process = getSelectedProcess(), members = process ? [process] : processes, {byTime} = view;
    const track = process ? createProcessTrack(process, byTime)
                          : createTrack(compactItems([byTime ? data.by_time : data.by_step]), byTime);
    const hasFailure = ({space}) => process.segments.some(({failure}) => isWithinSpace(failure?.space, space));
    const coversTotal = peak => track.charts.flatMap(chart => chart.spaces)
        .every(([space]) => !isSpaceSelected(strings[space]) || isWithinSpace(strings[space], peak.space));
    const limitedPeaks = findHighestPeaks(members, view.space).filter(peak => process && peak.limit !== undefined)
        .sort((a, b) => hasFailure(b) - hasFailure(a)).slice(0, MAX_MARKERS_PER_KIND);
    const chart = createTimelineChart(track, members, view.space, limitedPeaks.filter(coversTotal),
                                      {id: "labels", title: "Memory by label", height: 230});
    const partialCharts = chart && limitedPeaks.filter(peak => !coversTotal(peak)).map((peak, i) => [
        createHtml("b", {class: "text"}, `Of which in ${peak.space}`),
        createTimelineChart(track, members, peak.space, [peak],
                            {id: `limited-${i}`, title: `Memory in ${peak.space}`, height: 140})]);
    const title = `Memory${view.space === null ? "" : ` in ${view.space}`}` +
                  (!isJob ? "" : process ? ` on ${formatProcess(process)}` : ", summed");
    const hint = createHtml("span", {class: "hint"}, " Drag to zoom. Keys: \u2190 \u2192 read, + \u2212 0 zoom.");
    const placeholder = createMuted(byTime ? "There are no samples." : "No step ended: choose \"By time\".");
    return createSection("timeline", title, [describeAxis(members, track), hint],
                         chart ?? (messages.growth && placeholder), partialCharts);
}

// ---- Growth ----

function describeGrowth(series) {
    const byTime = isJudgedByTime(series);
    const rate = series.blocks_per_step ?? series.blocks_per_second ?? series.bytes_per_step ?? series.bytes_per_second;
    const onset = formatPosition(byTime ? 1000 * series.since_seconds : series.since_step, byTime);
    const scope = series.ranks > 1 ? `, summed over ${formatProcessCount(series.ranks)}; fastest` : isJob ? "," : "";
    return `${formatRate(rate, byTime, "blocks_per_step" in series)} since ${onset}${scope}` +
           formatProcessSuffix(series);
}

// Draws `series.trace`, which comes from the process where `series` grows fastest.
function createGrowthChart(series, id, severity, width) {
    const {trace} = series, track = createTrack([trace], trace.by_time), name = series.description ?? getLabel(series);
    const values = track.sumCurves(() => [trace.values]), initial = values[findFloorIndex(track.xs, trace.since)];
    // A small gain on a large base would look flat, so such a base is subtracted.
    const base = !trace.by_count && initial > 0.8 * findMax(values) ? initial : 0;
    const baseNote = base ? ` above ${formatSize(base)}` : "";
    return createChart({
        id, title: `Growth of ${name}`, height: 80, width, xs: track.xs, byTime: trace.by_time,
        isStacked: true, byCount: trace.by_count,
        markers: [{x: trace.since, severity, text: (baseNote + formatProcessSuffix(series)).trim()}],
        lines: [{name: name + baseNote, color: `var(--${severity}-band)`,
                 values: values.map(value => Math.max(value - base, 0))}],
    });
}

function createGrowthCard(series, id, severity) {
    const isWide = getContentWidth() > 800;
    const gain = createMuted(`gained ${formatSize(series.gained_bytes)}`,
                             series.gained_count > 0 && ` in ${formatCount(series.gained_count, "block")}`,
                             series.orphaned_count > 0 && `; ${formatSize(series.orphaned_bytes)} orphaned`);
    const name = series.description ? createHtml("b", {}, series.description) : createNameCell(series);
    return createHtml("div", {class: `growth-card ${isWide ? "wide" : ""}`, "data-matches": 1},
        createHtml("div", {class: "text"}, createHtml("div", {class: severity}, describeGrowth(series)), gain,
                   createHtml("div", {}, name)),
        series.trace && createGrowthChart(series, id, severity, isWide ? 460 : getContentWidth()));
}

// The first visible series get a card, and the rest a table row, so a search can give any series a card.
function createGrowthSection(kind) {
    const list = listGrowingSeries(kind).filter(isEntryVisible), {title, severity} = messages[kind];
    const hasCard = (series, i) => i < MAX_GROWTH_CARDS || series.description;
    const createCell = series => [createHtml("div", {class: severity}, describeGrowth(series)), createNameCell(series)];
    return createSection(kind, title, "",
        list.filter(hasCard).map((series, i) => createGrowthCard(series, `${kind}-${i}`, severity)),
        createTable(kind, [{...NAME_COLUMN, createCell}, createSizeColumn("Gained", "gained_bytes")],
                    list.filter((series, i) => !hasCard(series, i))));
}

// ---- Resident memory ----

const LATEST_SAMPLE_CAVEAT = "Each process contributes its latest sample.";

// Sums the curve `key` over `members`. `sampling` is the last argument of alignCurves().
function sumProcessCurves(members, key, sampling) {
    const {xs, curves} = alignCurves(members, view.byTime, chart => [chart[key]], sampling);
    return {xs, values: xs.map((_, i) => sumBy(curves, values => values[i] ?? 0))};
}

// Shows the selected process, or else the node of the forecast, or else the node with the highest peak.
function createResidentSection() {
    if (view.search)
        return null;
    const forecast = messages.forecasts && report.forecast.find(({what}) => what === "node");
    const process = getSelectedProcess(), host = process?.host ?? (forecast || report.nodes[0]).host;
    const members = process ? [process] : processes.filter(member => member.host === host);
    const resident = sumProcessCurves(members, "resident", {intervalCount: members.length > 1 ? 1000 : 65536});
    const untracked = sumProcessCurves(members, "untracked", {xs: resident.xs});
    const hasForecast = forecast && forecast.host === host && forecast.ranks === members.length;
    const chart = resident.values.some(bytes => bytes > 0) && createChart({
        id: "resident-chart", title: "Resident memory", height: 140,
        xs: resident.xs, byTime: view.byTime, canZoom: true,
        lines: [{name: "resident", color: COLORS[0], values: resident.values},
                {name: "of which untracked, at least", color: COLORS[1], values: untracked.values}],
        forecast: hasForecast && forecast,
        limits: hasForecast ? [{y: forecast.limit, text: `limit: ${formatSize(forecast.limit)}`}] : [],
        getCaveat: () => members.length > 1 && LATEST_SAMPLE_CAVEAT,
    });
    const scope = !isJob ? ""
                : members.length === 1 ? ` on ${formatProcess(members[0])}`
                : ` of the ${formatProcessCount(members.length)} on ${host || "one node"}`;
    return createSection("resident", `Resident memory${scope}`, "", chart,
                         splitLines(messages.resident).map(line => createHtml("div", {class: "muted text"}, line)));
}

// ---- Blocks at the end, at the peak, and over the run ----

// Returns one entry for the orphans of `entry`, and one for its other blocks, where each exists.
function splitByReachability(entry) {
    if (!entry.orphans)
        return [entry];
    const {held_by, least, most, regions, region, ...name} = entry;
    return compactItems([{...name, ...entry.orphans, isOrphaned: true},
                         entry.not_orphaned && {...name, held_by, ...entry.not_orphaned}]);
}

const programEntries = sortByBytes(report.live.filter(entry => !entry.library).flatMap(splitByReachability));
const runtimeEntries = report.live.filter(entry => entry.library).map(entry =>
    ({...entry, note: entry.orphaned_count > 0 && `${formatSize(entry.orphaned_bytes)} orphaned`}));
const isReachabilityKnown = report.orphans_judged && report.last_search_step === null;

// Returns " on rank 2" if only that process has blocks in `entries`.
function formatSoleOwner(entries) {
    const isOnFirstOwner = ({most, bytes}) =>
        most.bytes === bytes && most.rank === entries[0].most.rank && most.pid === entries[0].most.pid;
    return isJob && entries.length > 0 && entries.every(isOnFirstOwner) ? formatProcessSuffix(entries[0].most) : "";
}

function createLiveSection(id, title, note, entries) {
    const maxColumn = {
        title: "Most",
        getValue: entry => entry.most.bytes,
        createCell: ({most}) => [formatSize(most.bytes), " ", createProcessLink(findProcess(most))],
    };
    const visible = entries.filter(isEntryVisible), scope = formatSoleOwner(visible) || (isJob ? ", summed" : "");
    return createSection(id, title, `${formatTotal(visible)}${scope}. ${note}`,
                         createTable(id, compactItems([NAME_COLUMN, AMOUNT_COLUMNS, isJob && maxColumn]), entries));
}

function createLiveSections() {
    const orphans = programEntries.filter(entry => entry.isOrphaned)
        .sort((a, b) => a.may_be_held_by_main - b.may_be_held_by_main);
    const [title, note] = isReachabilityKnown ? ["Still reachable", "Live at the end, and a pointer leads to each."]
                                              : [messages.leaks.title, "At the end."];
    return [createLiveSection("orphans", "Orphaned", "No pointer leads to them.", orphans),
            createLiveSection("live", title, note, programEntries.filter(entry => !entry.isOrphaned)),
            createLiveSection("runtimes", "Held by runtimes", "These are not leaks of the program.", runtimeEntries),
            createLiveSection("kept", "Kept, suppressed or still mapped", "These are not leaks.", report.kept)];
}

function createSelectedProcessSection() {
    const entries = view.process?.segments.at(-1).live?.map(([space, label, site, library, bytes, count]) =>
        ({space: strings[space], label: strings[label], site: strings[site], library: strings[library], bytes, count}));
    return isJob && entries && createSection("largest", `Largest on ${formatProcess(view.process)}`, "At its end.",
                                             createTable("largest", [NAME_COLUMN, ...AMOUNT_COLUMNS], entries));
}

function createEndFlameSection() {
    const note = `${isJob ? `Over ${formatProcessCount(processes.length)}. ` : ""}Orphans are red.`;
    const entries = [...programEntries, ...runtimeEntries.flatMap(splitByReachability), ...report.kept];
    return createSection("end-flame", "Callers at the end", note, createFlameGraph("end-flame", entries));
}

const describePeak = peak => `${formatSize(peak.held_bytes)} of ${peak.space}${formatProcessSuffix(peak)}` +
                             (report.steps > 0 ? `, in step ${formatInteger(peak.step)}` : "");

// The flame graph shows the highest peak among the selected spaces.
function createPeakSections() {
    const peaks = report.peak.filter(peak => peak.holders.length > 0 && isSpaceSelected(peak.space));
    if (peaks.length === 0)
        return null;
    const [highest] = peaks, outermost = removeNestedPeaks(peaks);
    const note = truncateText(outermost.map(describePeak).join("; "), 300);
    const unattributed = {space: highest.space, label: "(other labels or sites)",
                          bytes: highest.held_bytes - sumBy(highest.holders, holder => holder.bytes)};
    return [createSection("peak-flame", "Callers at the peak", `${describePeak(highest)}.`,
                          createFlameGraph("peak-flame", [...highest.holders, unattributed])),
            createSection("peak", "Holders at the peak", `${note}.`,
                          createTable("peak", [NAME_COLUMN, ...AMOUNT_COLUMNS], outermost.flatMap(peak => peak.holders),
                                      {isSearchIndex: true}))];
}

function createSiteSection() {
    const note = `Includes freed blocks.${data.are_sites_pruned ? " The smallest sites and callers are omitted." : ""}`;
    const columns = [NAME_COLUMN, ...AMOUNT_COLUMNS, createSizeColumn("Most held", "max_bytes")];
    return createSection("sites", "Allocated over the run", note,
                         createTable("sites", columns, data.sites, {isSearchIndex: true}));
}

// ---- Ranks, devices and nodes ----

// Summarizes `curves`, one for each process, for a job with too many processes to draw each.
function createQuantileLines(xs, curves) {
    const sorted = xs.map((_, i) =>
        Float64Array.from(curves.map(values => values[i]).filter(bytes => bytes >= 0)).sort());
    const quantiles = [["most", 1, COLORS[1]], ["median", 0.5, COLORS[0]], ["least", 0, COLORS[2]]];
    return quantiles.map(([name, quantile, color]) => {
        const values = sorted.map(column => column[Math.floor(quantile * (column.length - 1))]);
        const formatOwners = index => {
            const owners = processes.filter((_, i) => curves[i][index] === values[index]);
            return owners.length > 1 ? formatProcessCount(owners.length) : formatProcess(owners[0]);
        };
        return {name, values, color, getNameAt: index => `${name} (${formatOwners(index)})`};
    });
}

// Aligning every process is slow, so the result for the current axis and space is cached.
let rankCurveCache = {};

function createRankChart() {
    const {byTime, space} = view, isSmallJob = processes.length <= COLORS.length;
    if (rankCurveCache.byTime !== byTime || rankCurveCache.space !== space) {
        const {xs, curves} = alignCurves(processes, byTime, selectSpaceTotals,
                                         {intervalCount: isSmallJob ? 8192 : 128});
        rankCurveCache = {byTime, space, xs, curves, quantileLines: isSmallJob ? [] : createQuantileLines(xs, curves)};
    }
    const {xs, curves, quantileLines} = rankCurveCache;
    const processLines = processes.map((process, i) => (isSmallJob || process === view.process) &&
        {name: formatProcess(process), values: curves[i], color: COLORS[isSmallJob ? i : 3]});
    const [most] = quantileLines, maxBytes = most && findMax(most.values), index = most?.values.indexOf(maxBytes);
    const markers = !maxBytes ? [] :
        [{x: xs[index], y: maxBytes, severity: "", text: `${most.getNameAt(index)}: ${formatSize(maxBytes)}`}];
    return createChart({id: "ranks-chart", title: "Memory by rank", height: 140, xs, byTime, canZoom: true, markers,
                        lines: compactItems([quantileLines, processLines]), getCaveat: () => LATEST_SAMPLE_CAVEAT});
}

function getProcessState(process) {
    if (process.segments.some(segment => segment.failure))
        return "out of memory";
    const {signal, exit_status: exitStatus, oom_kill: hasOomKill} = process.termination ?? {};
    if (hasOomKill || signal || exitStatus)
        return hasOomKill ? "out-of-memory kill" : signal ? `signal ${signal}` : `exit status ${exitStatus}`;
    if (process.stopped)
        return "partly recorded";
    return !process.ended ? "unfinished" : process.kind === "dump" ? "dump" : "finished";
}

// `live_bytes` and `peak_bytes` of the result cover only the selected spaces.
function createRankRow(process) {
    const selectSpaces = segment => segment.peaks.filter(({space}) => isSpaceSelected(strings[space]));
    return {...process, process, description: formatProcess(process), state: getProcessState(process),
            ...view.space !== null && {live_bytes: sumBy(selectSpaces(process.segments.at(-1)), peak => peak.live)},
            peak_bytes: findMax(process.segments.flatMap(selectSpaces).map(peak => peak.bytes))};
}

// Lists the outliers first: failed allocations, the first kill, unfinished runs, the highest peak, and growth.
function listRankRows() {
    const rows = processes.map(createRankRow), maxPeak = findMax(rows.map(row => row.peak_bytes));
    const isFirstKill = ({termination}) => Boolean(termination?.signal) && termination.rank === report.termination.rank;
    return rows.sort((a, b) => getFailureOrder(a.process) - getFailureOrder(b.process) ||
        isFirstKill(b) - isFirstKill(a) || a.ended - b.ended ||
        (b.peak_bytes === maxPeak) - (a.peak_bytes === maxPeak) || b.growing - a.growing ||
        b.peak_bytes - a.peak_bytes);
}

function createRankSection() {
    const columns = [{...createTextColumn("Name", "description"), createCell: row => createProcessLink(row.process)},
                     createTextColumn("Host", "host"), createTextColumn("State", "state"),
                     createCountColumn("Steps", "steps"), createSizeColumn("Live", "live_bytes"),
                     createSizeColumn("Peak", "peak_bytes"), createSizeColumn("Resident", "resident_bytes"),
                     createCountColumn("Growing", "growing")];
    const note = view.space === null ? "Peak is that of the largest space." : `Live and Peak are of ${view.space}.`;
    return isJob && createSection("ranks", data.has_duplicate_ranks ? "Processes" : "Ranks", note,
                                  !view.search && createRankChart(), createTable("ranks", columns, listRankRows()));
}

function createDeviceSection() {
    const columns = compactItems([
        createTextColumn("Space", "space"), isJob && RANK_COLUMN, createSizeColumn("Used", "used_bytes"),
        createSizeColumn("Tracked", "tracked_bytes"), createSizeColumn("Capacity", "capacity_bytes"),
        {title: "Used by", isText: true,
         getValue: row => row.used_scope === "process" ? "this process" : "all processes"}]);
    return createSection("devices", "Devices", "At the peak of use, according to the driver.",
                         createTable("devices", columns, report.devices));
}

function createNodeSection() {
    const columns = [createTextColumn("Host", "host"), createCountColumn("Ranks", "ranks"),
                     createSizeColumn("Resident", "resident_bytes")];
    return report.nodes.length > 1 && createSection("nodes", "Nodes", "The ranks' resident peaks, summed.",
                                                    createTable("nodes", columns, report.nodes));
}
