// The first view: where the time went.

const FIRST_ROWS = 6;
const CLOCK_PAINTS = ["#4f8ef0", "#e0a030", "#b48ad8", "#b6bdc9"];  // In the order of the data.

const siteLink = (number) => link(data.sites[number].name, () => chooseSite(number));
const planLink = (number) => link(`plan ${number + 1}`, () => choosePlan(number).then(() => openView("Graph")));
const changeText = ({ what, detail, line }) =>
  what + (line === null ? "" : ` at ${lineLabel(line)}`) + (detail ? `: ${detail}` : "");

function clockBar({ clock }) {
  const total = sum(clock, ([, time]) => time);
  return html("section", { id: "clock" },
    html("h2", {}, `${seconds(total)} in all`),
    html("div", { class: "stacked" }, clock.map(([, time], i) =>
      html("div", { style: `flex: ${1000 * time / total}; background: ${CLOCK_PAINTS[i]}` }))),
    legend(clock.map(([name, time], i) =>
      [CLOCK_PAINTS[i], html("b", {}, seconds(time)), ` in ${name} `, faint(percent(time / total))])));
}

function hottestKernels({ hottest }) {
  const rows = hottest.map((numbers) => {
    const sites = numbers.map((number) => data.sites[number]), total = (field) => sum(sites, (x) => x[field]);
    const time = total("seconds"), share = shareOf(time), rate = (field) => total(field) / (time || 1e-9);
    return [html("div", { class: "bar", style: `--share: ${100 * share}%` }, percent(share)),
      seconds(time), total("runs").toLocaleString("en"), flops(rate("ops")), bandwidth(rate("bytes")),
      [siteLink(numbers[0]), sites.length > 1 && faint(` and ${sites.length - 1} alike`)],
      lineOfCode(sites[0].line)];
  });
  const columns = [["Share", "figure"], ["Time", "figure"], ["Runs", "figure extra"],
    ["Arithmetic", "figure rate extra"], ["Memory", "figure rate extra"], ["Kernel", "kernel"], ["Line", ""]];
  return [html("h2", {}, "Hottest kernels"), table("hottest", columns, rows, FIRST_ROWS)];
}

function recompiles({ repeats }) {
  const others = ([, ...rest]) => rest.length > 0 &&
    faint(". Of this kind too: ", commas(rest.slice(0, 8).map(planLink)), rest.length > 8 && "…");
  const rows = repeats.map((row) => [seconds(row.seconds), row.plans.length,
    lineLabel(data.plans[row.plans[0]].line), [planLink(row.plans[0]), `: ${changeText(row)}`, others(row.plans)]]);
  const columns = [["Time", "figure"], ["Plans", "figure"], ["Line", "place"], ["Cause", "prose"]];
  return [html("h2", {}, "Compiled again"),
    rows.length ? table("repeats", columns, rows, FIRST_ROWS) : html("p", { class: "faint" }, "Nothing was.")];
}

function jittedCalls({ misses, replays }) {
  const rows = misses.map((row) => [seconds(row.seconds), row.count, lineLabel(row.line),
    [html("code", {}, row.function), `: ${row.cause}`]]);
  const columns = [["In Python", "figure"], ["Calls", "figure"], ["Line", "place"], ["Cause", "prose"]];
  const missed = sum(misses, (row) => row.count), calls = missed + sum(replays, ([, number]) => number);
  return [html("h2", {}, "Jitted calls that were not replayed ", calls > 0 && faint(`${missed} of ${calls}`)),
    rows.length ? table("misses", columns, rows, FIRST_ROWS) : html("p", { class: "faint" }, "No function was jitted.")];
}

function compileTimes({ stages }) {
  const plans = [...data.plans.entries()].sort(([, a], [, b]) => compileSeconds(b) - compileSeconds(a));
  const rows = plans.map(([number, plan]) =>
    [seconds(compileSeconds(plan)), plan.sites.length, planLink(number), lineOfCode(plan.line)]);
  const columns = [["Time", "figure"], ["Steps", "figure"], ["Plan", "place"], ["Line", ""]];
  const longest = stages.slice(0, 3).map(([name, time]) => `${name} ${seconds(time)}`).join(", ");
  return [html("h2", {}, "Compiling"), table("compiles", columns, rows, FIRST_ROWS / 2),
    html("p", { class: "faint" }, `Longest stages, summed over threads: ${longest}. ` +
      "The viewer compiles everything anew, where a plain run would use the cache.")];
}

function summaryView() {
  const parts = [clockBar, hottestKernels, recompiles, jittedCalls, compileTimes];
  return html("div", { class: "report" }, parts.map((part) => part(data.summary)));
}
