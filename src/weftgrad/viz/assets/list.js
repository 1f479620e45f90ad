// The list on the left: the kernels and copies of one plan, or of all.

const COLUMNS = {  // How each sorts when it is first clicked.
  "#": (a, b) => a - b,
  Kernel: (a, b) => inOrder(data.sites[a].name, data.sites[b].name),
  Device: (a, b) => inOrder(data.sites[a].device, data.sites[b].device),
  "Per run": (a, b) => meanOf(data.sites[b]) - meanOf(data.sites[a]),
  Share: (a, b) => data.sites[b].seconds - data.sites[a].seconds,
};
const RISING = ["#", "Kernel", "Device"];
const order = { column: "Share", isReversed: false };
const meanOf = (site) => site.seconds / (site.runs || 1);

function sortBy(column) {
  Object.assign(order, { column, isReversed: column === order.column && !order.isReversed });
  showList();
  byId("sites").scrollTop = 0;
}

function listRow(number) {
  const site = data.sites[number], share = shareOf(site.seconds);
  const facts = { value: number, title: site.name, style: `--share: ${100 * share}%` };
  return html("li", {}, html("button", { ...facts, onclick: () => chooseSite(number) },
    swatch(paintOf(site)),
    html("span", { class: "name" }, site.name),
    html("span", { class: "share" }, percent(share)),
    html("span", { class: "where faint" }, `${devicesOf(site)} · ${lineLabel(site.line)}`),
    html("span", { class: "mean faint" }, site.runs ? seconds(meanOf(site)) : "never run")));
}

function showList() {
  const wanted = byId("filter").value.toLowerCase(), plan = data.plans[byId("plans").value];
  const text = (site) => `${site.name} ${devicesOf(site)} ${lineLabel(site.line)}`.toLowerCase();
  const numbers = (plan?.sites ?? [...data.sites.keys()]).filter((n) => text(data.sites[n]).includes(wanted));
  numbers.sort((a, b) => COLUMNS[order.column](a, b) * (order.isReversed ? -1 : 1));
  refill(byId("sites"), numbers.map(listRow));
  for (const button of byId("columns").children) {
    const isRising = RISING.includes(button.name) !== order.isReversed;
    button.className = button.name !== order.column ? "" : isRising ? "rising" : "falling";
  }
  markInList();
}

function markInList() {
  byId("sites").querySelector(".chosen")?.classList.remove("chosen");
  const button = byId("sites").querySelector(`[value="${state.site}"]`);
  button?.classList.add("chosen");
  button?.scrollIntoView({ block: "nearest" });
}

function startList() {
  const option = (value, text) => html("option", { value }, text);
  refill(byId("plans"), option("all", `All plans: ${count(data.sites.length, "step")}`),
    data.plans.map((plan, number) => option(number,
      `Plan ${number + 1}: ${count(plan.sites.length, "step")}, ${percent(shareOf(planSeconds(plan)))}`)));
  refill(byId("columns"), Object.keys(COLUMNS).map((name) => {
    const title = name === "#" ? "Sort in running order" : `Sort by ${name.toLowerCase()}`;
    return html("button", { name, title, onclick: () => sortBy(name) }, name);
  }));
  byId("plans").addEventListener("change", ({ target }) =>
    (target.value === "all" ? showList() : choosePlan(Number(target.value))));
  byId("filter").addEventListener("input", showList);
  showList();
}
