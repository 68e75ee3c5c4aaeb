// The heading, the verdicts and the controls, and the start-up of the page.

// The largest timestamp that Date can represent is 8.64e15 ms.
const MAX_TIMESTAMP_MS = 8e15;

// ---- The heading and the verdicts ----

function renderHeading() {
    const command = report.command.replace(/^\S+/, getBasename), hosts = report.nodes.map(node => node.host);
    const date = data.start_ms > 0 && data.start_ms < MAX_TIMESTAMP_MS && formatDate(data.start_ms);
    const restartCount = findMax(processes.map(process => process.restarts));
    const details = compactItems([
        date,
        hosts.length > 1 ? formatCount(hosts.length, "node") : hosts[0],
        isJob ? formatProcessCount(processes.length) : `rank ${processes[0].rank}`,
        restartCount && formatCount(restartCount, "restart"),
        report.steps && formatCount(report.steps, "step"),
        messages.growth && `${report.seconds.toFixed(1)} s`]);
    document.title = escapeControls(compactItems([truncateText(command, 60), date, "Stowage"]).join(" \u00b7 "));
    setChildren(getElement("heading"), createHtml("h1", {}, truncateText(command, 100) || "Stowage"),
                createMuted(details.join(" \u00b7 ")));
}

// Uses the rate of a trace, which is that of one process. The rates in the report are sums over processes.
function describeFastestGrowth() {
    const named = worstSeries.filter(series => !series.description);
    const candidates = (named.length ? named : worstSeries).filter(series => series.trace);
    if (candidates.length === 0)
        return null;
    const {by_time: byTime, by_count: byCount} = candidates[0].trace;
    const [fastest] = candidates.filter(({trace}) => trace.by_time === byTime && trace.by_count === byCount)
        .sort((a, b) => b.trace.rate - a.trace.rate);
    const name = fastest.description ?? abbreviateName(getLabel(fastest), worstLabels);
    return `Fastest ${formatRate(fastest.trace.rate, byTime, byCount)}: ${name}${formatProcessSuffix(fastest)}`;
}

const describeFailure = failure =>
    `${formatSize(failure.bytes)} refused for ${abbreviateName(getLabel(failure))}` +
    formatProcessSuffix(failure) + (report.refused.length > 1 ? `, the first of ${report.refused.length}` : "");

function describeLeaks() {
    const entries = report.live.filter(entry => !entry.library);
    const orphans = compactItems(entries.map(entry => entry.orphans));
    const reachability = orphans.length > 0
        ? `${formatSize(sumBy(orphans, part => part.bytes))} of it orphaned${formatSoleOwner(orphans)}`
        : isReachabilityKnown && "all still reachable";
    return entries.length > 0 && [formatTotal(entries), reachability];
}

function createVerdictCard(id, heading, {severity = "", title, qualifier}, ...notes) {
    return createHtml("div", {id: `verdict-${id}`}, createMuted(heading), createHtml("b", {class: severity}, title),
                      qualifier?.trim(), compactItems(notes).map(note => createHtml("div", {}, note)));
}

function renderVerdicts() {
    const peak = report.peak.find(({space}) => isSpaceSelected(space)), [failure] = report.refused, {resident} = report;
    setChildren(getElement("verdicts"),
        createVerdictCard("run", "Run", messages.run, failure && describeFailure(failure)),
        messages.growth && createVerdictCard("growth", "Growth", messages.growth, describeFastestGrowth()),
        createVerdictCard("leaks", "At the end", messages.leaks, describeLeaks()),
        peak && createVerdictCard("peak", `Peak of ${peak.space}`, {title: formatSize(peak.bytes)},
                                  peak.limit !== undefined && `of a limit of ${formatSize(peak.limit)}`,
                                  formatProcessSuffix(peak), resident.peak_bytes &&
                                  `resident: ${formatSize(resident.peak_bytes)}${formatProcessSuffix(resident)}`));
    const [forecastTitle, ...forecasts] = splitLines(messages.forecasts);
    setChildren(getElement("warnings"),
                forecasts.map(line => createHtml("p", {class: "error"}, `${forecastTitle}: ${line}.`)),
                splitLines(messages.caveats).map(line => createHtml("p", {class: "warning"}, line)));
}

// ---- The controls: the search, and the choice of rank, space, axis and range ----

const spaceNames = report.peak.map(peak => peak.space).sort(collator.compare);

// `getChanges` maps the index of the chosen option to an argument for updateView().
function initializeSelect(id, isVisible, options, getChanges) {
    const select = getElement(id);
    setChildren(select, options.map(text => createHtml("option", {}, text)));
    select.hidden = !isVisible;
    select.onchange = () => updateView(getChanges(select.selectedIndex));
}

// An empty box leaves its end of the range open.
function applyTypedRange() {
    const readBound = (id, fallback) =>
        getElement(id).value ? Math.round(getElement(id).value * (view.byTime ? 1000 : 1)) : fallback;
    const range = [readBound("from", -Infinity), readBound("to", Infinity)];
    updateView({range: range.some(Number.isFinite) ? range : null});
}

function initializeControls() {
    initializeSelect("process", isJob,
                     [data.has_duplicate_ranks ? "All processes" : "All ranks", ...processes.map(formatProcess)],
                     index => ({process: processes[index - 1] ?? null}));
    initializeSelect("space", spaceNames.length > 1, ["All spaces", ...spaceNames],
                     index => ({space: spaceNames[index - 1] ?? null}));
    initializeSelect("axis", messages.growth && report.steps > 0, ["By step", "By time"],
                     index => ({byTime: index === 1, range: null}));
    getElement("range").hidden = !messages.growth;
    getElement("from").onchange = getElement("to").onchange = applyTypedRange;
    getElement("reset-range").onclick = () => updateView({range: null});
    getElement("search").oninput = event => updateView({search: event.target.value.trim().toLowerCase()});
}

function createMatchLink(section) {
    const count = sumBy([...section.querySelectorAll("[data-matches]")], element => Number(element.dataset.matches));
    const title = section.querySelector("h2").textContent;
    return count > 0 && createHtml("a", {href: `#${section.id}`}, `${title}: ${formatInteger(count)}`);
}

// Replaces the controls on a printed page.
const describeFilters = (unit, from, to) => compactItems([
    view.search && `search "${view.search}"`, isJob && view.process && `charts of ${formatProcess(view.process)}`,
    view.space !== null && `space ${view.space}`,
    view.range && !isRangeReversed() && `${unit.toLowerCase()} ${from || "first"} to ${to || "last"}`]).join("; ");

// Must run after the sections are rendered, because it counts their matches.
function renderControls() {
    getElement("process").selectedIndex = processes.indexOf(view.process) + 1;
    getElement("space").selectedIndex = spaceNames.indexOf(view.space) + 1;
    getElement("axis").selectedIndex = Number(view.byTime);
    const [from, to] = (view.range ?? [-Infinity, Infinity])
        .map(x => Number.isFinite(x) ? String(x / (view.byTime ? 1000 : 1)) : "");
    [getElement("from").value, getElement("to").value] = [from, to];
    const unit = view.byTime ? "Seconds" : "Steps", filters = describeFilters(unit, from, to);
    setChildren(getElement("unit"), unit);
    setChildren(getElement("filters"), filters && `Filtered by: ${filters}.`);
    getElement("reset-range").disabled = !view.range;
    const links = compactItems([...document.querySelectorAll("section")].map(createMatchLink));
    setChildren(getElement("matches"),
        isRangeReversed() && createHtml("span", {class: "error"}, `The range is not applied: ${from} is after ${to}.`),
        view.search && (links.length ? links : `Nothing matches${view.space === null ? "" : ` in ${view.space}`}.`));
}

// ---- Start-up ----

function renderPage() {
    const focusedId = document.activeElement?.id;
    setChildren(getElement("sections"),
                createFailureSection(), createTimelineSection(), TREND_KINDS.map(createGrowthSection),
                createResidentSection(), createLiveSections(), createSelectedProcessSection(), createEndFlameSection(),
                createPeakSections(), createRankSection(), createDeviceSection(),
                createNodeSection(), createSiteSection());
    renderVerdicts();
    renderControls();
    getElement(focusedId)?.focus({preventScroll: true});
}

initializeView();
renderHeading();
initializeControls();
renderPage();
addEventListener("viewchange", renderPage);
addEventListener("beforeprint", () => updateView({isPrinting: true}));
addEventListener("afterprint", () => updateView({isPrinting: false}));

// Charts are drawn at their displayed size, so that their text is not scaled.
let renderedWidth = getContentWidth();
new ResizeObserver(() => {
    if (renderedWidth !== getContentWidth()) {
        renderedWidth = getContentWidth();
        requestAnimationFrame(renderPage);
    }
}).observe(getElement("verdicts"));
