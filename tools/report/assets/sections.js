// The sections that are made of text, bars and tables.

function tilesSection(device) {
  const tile = (label, value, detail) => el("div.tile", el("span.muted", label), el("b", value), el("span.muted", detail));
  const { peak_live_bytes: live, peak_held_bytes: held, total_bytes: total } = device;
  const steps = device.steps ? `in ${plural(device.steps, "step")}` : "in the allocator";
  const caught = device.caught_ooms && `${plural(device.caught_ooms, "out-of-memory error")} caught`;
  return el(
    "div.tiles",
    tile("Peak live", size(live), total ? `${percent(live, total)} of the ${size(total)} card` : "in tensors"),
    held != null && tile("Peak held", size(held), live && `${(held / live).toFixed(3)} times peak live`),
    tile("Live at the end", size(device.live_bytes), held != null && `of ${size(device.held_bytes)} held`),
    device.events != null && tile("Events", count(device.events), caught || steps),
    device.driver_calls != null && tile("Driver calls", count(device.driver_calls), "since the program began"),
  );
}

function failureSection(oom) {
  const parts = [["c0", "live"], ["c1", "pending"], ["other", "idle"], ["c3", "foreign"], ["c2", "free"], ["alarm", "request"]]
    .map(([colour, name]) => [colour, oom[`${name}_bytes`], name])
    .filter(([, bytes]) => bytes > 0);
  const more = [oom.message, ...oom.stack].filter(Boolean).join("\n");
  const section = card(
    `Out of memory${oom.recovered ? ", and recovered" : ""}: ${size(oom.request_bytes)} requested`,
    oom.source && `at ${oom.source}`,
    el("p", el("b", `Cause: ${oom.cause}. `), oom.explanation),
    bar(parts, parts.reduce((sum, [, bytes]) => sum + bytes, 0), "div.bar.wide"),
    legend(parts.map(([colour, bytes, name]) => [colour, `${name} ${size(bytes)}`])),
    more && el("details.more", el("summary.muted", "Details"), el("pre", more)),
  );
  section.classList.toggle("alarm", !oom.recovered);
  return section;
}

// A name with its bytes and their share. It opens if it has `inside`.
function shareRow(name, colour, bytes, whole, inside) {
  const cells = [name, bar([[colour, bytes]], whole), el("span", size(bytes)), el("span.muted", percent(bytes, whole))];
  name.title ||= name.textContent;
  return inside ? el("details", el("summary.row", cells), inside) : el("div.row", cells);
}

function holdersSection(moment, chooser) {
  const line = (holder) => {
    const name = el("span.name", swatch(holderColour(holder)), withoutFolders(holder.source));
    name.append(el("span.muted", ` ${holder.function}`));
    name.title = holder.file;
    const facts = `${plural(holder.blocks, "block")}. The largest, ${size(holder.largest_bytes)}, came from:`;
    const inside = holder.stack.length && el("pre", [facts, ...holder.stack].join("\n"));
    return shareRow(name, holderColour(holder), holder.bytes, moment.live_bytes, inside);
  };
  const module = (node, depth) => {
    const name = styled(el("span.name", node.name), { paddingLeft: `${14 * depth}px` });
    const inside = node.children.length && node.children.map((child) => module(child, depth + 1));
    const row = shareRow(name, "muted", node.bytes, moment.live_bytes, inside);
    row.open = node.bytes > moment.live_bytes / 2;
    return row;
  };
  const byLine = card(`Live at the ${moment.name}, by source line`, null, el("div.scroll", moment.holders.map(line)));
  byLine.firstChild.append(chooser);
  return el("div.pair", byLine, card("By module", null, el("div.scroll", moment.modules.map((node) => module(node, 0)))));
}

function binsSection(bins) {
  const held = (row) => [["c0", row.live_bytes], ["c1", row.pending_bytes], ["other", row.idle_bytes]];
  const most = Math.max(...bins.map((row) => row.live_bytes + row.pending_bytes + row.idle_bytes));
  const columns = [
    { title: "Bin", key: "bin_bytes", format: (bytes) => (bytes ? roundSize(bytes) : "larger") },
    { title: "Held", draw: (row) => bar(held(row), most) },
    { title: "Live", key: "live_bytes", format: size },
    { title: "Pending", key: "pending_bytes", format: size },
    { title: "Idle", key: "idle_bytes", format: size },
    { title: "Peak live", key: "peak_live_bytes", format: size },
    { title: "Hits", key: "hits", format: count },
    { title: "Misses", key: "misses", format: count },
    { title: "Driver calls", key: "driver_calls", format: count },
  ];
  const key = legend([["c0", "live"], ["c1", "pending"], ["other", "idle"]]);
  return card("The allocator's bins", "At the end. Click a title to sort.", sortableTable(columns, [...bins].reverse()), key);
}

function sizesSection(sizes, title) {
  const share = (key, colour) => {
    const most = Math.max(...sizes.map((row) => row[key]));
    return { title: "", draw: (row) => bar([[colour, row[key]]], most) };
  };
  const columns = [
    { title: "Up to", key: "up_to_bytes", format: roundSize },
    { title: "Live at the peak", key: "bytes_at_peak", format: size },
    share("bytes_at_peak", "c0"),
    { title: "Blocks at the peak", key: "blocks_at_peak", format: count },
    { title: "Requests", key: "requests", format: count },
    share("requests", "other"),
  ];
  return card(title, "Click a title to sort.", sortableTable(columns, [...sizes].reverse()));
}

function plansSection(plans, total) {
  const columns = [
    { title: "Layer", key: "layer" },
    { title: "Pass", key: "pass_name" },
    { title: "Problem", key: "problem" },
    { title: "Plan", key: "plan" },
    { title: "Workspace", key: "workspace_bytes", format: size },
    { title: "Budget", key: "budget_bytes", format: size },
    { title: "Why", key: "reason" },
  ];
  const hint = total > plans.length ? `The first ${count(plans.length)} of ${count(total)}.` : `${plural(total, "choice")}.`;
  const section = card("Plans and workspaces", hint, sortableTable(columns, plans));
  const filter = Object.assign(el("input.push"), { type: "search", placeholder: "Filter", ariaLabel: "Filter the plans" });
  filter.oninput = () => {
    const matches = (row) => Object.values(row).join(" ").toLowerCase().includes(filter.value.toLowerCase());
    section.lastChild.replaceWith(sortableTable(columns, plans.filter(matches)));
  };
  section.firstChild.append(filter);
  return section;
}
