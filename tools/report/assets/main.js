// Puts the sections together, and again whenever the reader chooses another device or moment.

const report = JSON.parse(document.getElementById("data").textContent);

function deviceSections(device, state) {
  const moments = device.moments ?? [];
  const moment = moments[state.moment];
  const chooser = choice(moments.map(({ name }) => name), state.moment, (index) => render({ ...state, moment: index }));
  const holders = moments.some(({ holders }) => holders.length) && holdersSection(moment, chooser);
  const map = moment?.map && mapSection(moment);
  if (!holders && map) map.firstChild.append(chooser);
  return [
    device.oom && failureSection(device.oom),
    tilesSection(device),
    device.chart && timelineSection(device, moment, state.view),
    holders,
    map,
    device.bins.length && binsSection(device.bins),
    device.sizes.length && sizesSection(device.sizes, device.bins.length ? "Requests by size" : "Bins, by powers of two"),
  ];
}

function render(state) {
  const device = report.devices[state.device];
  const simulated = report.simulated && !device?.name.includes("simulated") && "simulated";
  const chips = [report.kind, device?.name, simulated].filter(Boolean);
  const names = report.devices.map(({ device, oom }) => `Device ${device}${oom ? " (ran out)" : ""}`);
  const options = Object.entries(report.options).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  const sections = [
    el(
      "header",
      el("h1", report.file),
      chips.map((text) => el("span.chip", text)),
      names.length > 1 ? choice(names, state.device, showDevice) : el("span.muted.push", "binpool report"),
    ),
    ...report.notes.map((note) => el("p.note", note)),
    ...(device ? deviceSections(device, state) : [el("p.note", "This file records no use of any device.")]),
    report.plans.length && plansSection(report.plans, report.plan_count),
    options.length && el("p.muted", `Options: ${options.join(", ")}`),
  ];
  document.querySelector("main").replaceChildren(...sections.filter(Boolean));
  redraw();
}

function showDevice(index) {
  const failure = report.devices[index]?.moments?.findIndex(({ name }) => name === "failure") ?? -1;
  render({ device: index, moment: Math.max(failure, 0), view: {} });
}

function redraw() {
  document.querySelectorAll("canvas").forEach((canvas) => canvas.redraw());
}

document.title = `${report.file} · binpool report`;
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
showDevice(Math.max(report.devices.findIndex(({ oom }) => oom), 0));
