// Small parts that every section uses. Strings become text nodes here, and nowhere become markup.

function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const unitOf = (bytes) => Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;

function size(bytes) {
  const unit = unitOf(bytes);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 2 : 0)} ${UNITS[unit]}`;
}

const roundSize = (bytes) => size(bytes).replace(/\.?0+ (?=.iB)/, " ");
const holderColour = (holder) => (holder?.colour == null ? "other" : `c${holder.colour}`);
const holderName = (holder) => `${holder.source} ${holder.function}`.trim();
const withoutFolders = (source) => source.split("/").at(-1);
const paint = (colour) => getComputedStyle(document.body).getPropertyValue(`--${colour}`);
const swatch = (colour) => styled(el("i.swatch"), { background: `var(--${colour})` });
const legend = (entries) => el("div.legend", entries.map(([colour, text]) => el("span", swatch(colour), text)));

function bar(parts, whole, spec = "div.bar") {
  const part = ([colour, bytes]) => styled(el("i"), { width: percent(bytes, whole), background: `var(--${colour})` });
  return el(spec, parts.filter(([, bytes]) => bytes > 0).map(part));
}

function card(title, hint, ...content) {
  return el("section.card", el("div.title", el("h2", title), hint && el("span.muted", hint)), content);
}

function choice(labels, chosen, onChoose) {
  const button = (label, index) => {
    const node = el("button", label);
    node.setAttribute("aria-pressed", index === chosen);
    node.onclick = () => onChoose(index);
    return node;
  };
  return el("span.choice.push", labels.map(button));
}

// Each row is [colour or null, label, value].
function showTip(pointer, rows) {
  const tip = document.getElementById("tip");
  const line = ([colour, label, value]) => el("div", colour && swatch(colour), label, el("b", value));
  tip.replaceChildren(...rows.filter(Boolean).map(line));
  tip.hidden = false;
  const fitsRight = pointer.clientX + tip.offsetWidth + 28 < innerWidth;
  tip.style.left = `${Math.max(fitsRight ? pointer.clientX + 14 : pointer.clientX - tip.offsetWidth - 14, 0)}px`;
  tip.style.top = `${Math.max(Math.min(pointer.clientY + 14, innerHeight - tip.offsetHeight - 8), 0)}px`;
}

function hideTip() {
  document.getElementById("tip").hidden = true;
}

// A canvas that is sharp at any pixel ratio. `draw(pen, width)` works in CSS pixels.
function picture(height, label, draw) {
  const canvas = styled(el("canvas"), { height: `${height}px` });
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", label);
  canvas.redraw = () => {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11.5px ${getComputedStyle(document.body).fontFamily}`;
    pen.textBaseline = "middle";
    draw(pen, canvas.clientWidth);
  };
  return canvas;
}

// A column is {title, key, format?, draw?}. One with a format holds numbers. A click on a title sorts.
function sortableTable(columns, rows) {
  const body = el("tbody");
  const cell = (column, row) => {
    const value = row[column.key];
    if (column.draw) return el("td", column.draw(row));
    return column.format ? el("td.number", value != null && column.format(value)) : el("td", value);
  };
  const fill = (ordered) => body.replaceChildren(...ordered.map((row) => el("tr", columns.map((c) => cell(c, row)))));
  const titles = columns.map((column) => {
    const title = el(column.format ? "th.number" : "th", column.title);
    if (column.draw) return title;
    title.tabIndex = 0;
    title.onkeydown = (event) => event.key === "Enter" && title.click();
    title.onclick = () => {
      const previous = title.getAttribute("aria-sort");
      const descending = previous ? previous === "ascending" : Boolean(column.format);
      titles.forEach((other) => other.removeAttribute("aria-sort"));
      title.setAttribute("aria-sort", descending ? "descending" : "ascending");
      const order = column.format ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
      fill([...rows].sort((a, b) => order(a[column.key], b[column.key]) * (descending ? -1 : 1)));
    };
    return title;
  });
  fill(rows);
  return el("div.scroll", el("table", el("thead", el("tr", titles)), body));
}
