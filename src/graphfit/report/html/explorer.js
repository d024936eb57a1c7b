// Moving through the graph: opening, selecting, searching, and the strip that shows all nodes at once.
"use strict";

const COLUMNS = 400, LISTED = 30, BULK = 0.8;

class Explorer {
  constructor(section, details) {
    const find = (selector) => section.querySelector(selector);
    Object.assign(this, readItems(details), { section, find, canvas: find(".canvas"), input: find("input") });
    this.drawing = new Drawing(JSON.parse(section.dataset.colours));
    this.matches = null;
    this.drawSkyline();
    this.reset();
    this.listen();
  }

  reset() {
    const close = (item) => {
      item.isOpen = item.box = null;
      item.children?.forEach(close);
    };
    close(this.root);
    const stages = this.root.children.filter((item) => item.leaves[0]?.kind);
    // A box that holds nearly everything says nothing while it is closed.
    const bulk = (group) => group.children.find((item) => item.children && item.leaves.length > BULK * this.nodes.length);
    for (let item = stages.length === 1 ? stages[0] : null; item; item = bulk(item)) item.isOpen = true;
    this.draw();
    const fitting = (this.canvas.clientWidth - 32) / parseFloat(this.canvas.firstChild.style.width);
    this.canvas.firstChild.style.zoom = this.zoom = fitting > 0 ? Math.min(1, Math.max(0.7, fitting)) : 1;
    this.select(stages[0] ?? this.root.children[0]);
    this.canvas.scrollTop = 0;
  }

  draw() {
    const { level } = this.drawing.level(this.root);
    level.style.zoom = this.zoom;
    this.canvas.replaceChildren(level);
    this.shade();
  }

  visible(group = this.root) {
    return group.children.flatMap((item) => [item, ...(item.isOpen ? this.visible(item) : [])]);
  }

  /** The item stays where it is on the screen, as far as scrolling allows. */
  setOpen(item, isOpen) {
    const before = item.box.getBoundingClientRect();
    item.isOpen = isOpen;
    this.drawing.forget(item);
    this.draw();
    const after = item.box.getBoundingClientRect();
    this.canvas.scrollBy((after.left + after.right - before.left - before.right) / 2, after.top - before.top);
    this.select(item);
  }

  /** What an earlier jump opened closes again, so that stepping through matches never draws the whole model. */
  reveal(node) {
    const toggle = (group, isOpen) => {
      group.isOpen = isOpen;
      this.drawing.forget(group);
    };
    this.opened?.forEach((group) => toggle(group, false));
    this.opened = [];
    for (let group = node.parent; group.parent; group = group.parent) if (!group.isOpen) this.opened.push(group);
    this.opened.forEach((group) => toggle(group, true));
    this.draw();
    this.select(node, true);
  }

  select(item, centred = false) {
    if (!item) return;
    this.selected?.box?.removeAttribute("aria-selected");
    this.selected = item;
    item.box.ariaSelected = true;
    this.canvas.setAttribute("aria-activedescendant", item.box.id);
    const head = item.box.firstChild.getBoundingClientRect(), view = this.canvas.getBoundingClientRect();
    const move = (from, to, low, high) => (centred || from < low || to > high - 16 ? (from + to - low - high) / 2 : 0);
    this.canvas.scrollBy(move(head.left, head.right, view.left, view.right), move(head.top, head.bottom, view.top, view.bottom));
    const first = Math.min(...item.leaves.slice(0, 1000).map((node) => node.index));
    const last = Math.max(...item.leaves.slice(-1000).map((node) => node.index));
    this.window.setAttribute("x", Math.floor(first / this.perColumn));
    this.window.setAttribute("width", Math.floor(last / this.perColumn) - Math.floor(first / this.perColumn) + 1);
    this.inspect(item);
  }

  links(nodes) {
    const links = nodes.slice(0, LISTED).map((node) => {
      const link = element("a", "node", ...breakable(node.name.split(";")[0]));
      this.lead(link, node);
      return link;
    });
    return nodes.length > LISTED ? [...links, `and ${nodes.length - LISTED} more`] : links;
  }

  lead(link, node) {
    link.href = `#${this.section.id}`;
    link.onclick = (event) => {
      event.preventDefault();
      if (!this.section.contains(link)) this.section.scrollIntoView();
      this.reveal(node);
      this.canvas.focus({ preventScroll: true });
    };
  }

  inspect(item) {
    const key = (kind, text) => element("span", "key", element("i", this.drawing.colour(kind)), text);
    const lines = (texts) => texts.slice(0, LISTED).map((text) => element("div", "", text));
    const heaviest = () => item.leaves.filter((node) => node.share).sort((a, b) => b.share - a.share).slice(0, 6);
    const facts = item.children
      ? {
          "Runs on": mixOf(item).map(({ kind, count }) => key(kind, `${kind}: ${counted(count, "node")}`)),
          Share: item.share ? [percent(item.share)] : [],
          "Heaviest nodes": this.links(heaviest()),
        }
      : {
          Op: [item.op],
          "Runs on": item.kind ? [key(item.kind, `${item.kind}, in stage ${item.stage}`)] : [],
          Share: item.share ? [percent(item.share)] : [],
          Result: item.result ? [item.result] : [],
          "Not taken by": lines(item.refusals),
          Reads: this.links(item.sources),
          "Read by": this.links(item.readers),
          "Also stands for": lines(item.merged),
        };
    const path = [];
    for (let group = item.parent; group.parent; group = group.parent) path.unshift(group.name);
    const rows = Object.entries({ In: path.length ? [path.join(" › ")] : [], ...facts }).filter(([, values]) => values.length);
    const list = rows.flatMap(([term, values]) => [element("dt", "", term), element("dd", "", ...values)]);
    this.find(".inspector").replaceChildren(element("h3", "", ...breakable(item.name)), element("dl", "", ...list));
  }

  /** All nodes from left to right, each as high as its share. */
  drawSkyline() {
    const ops = this.nodes.filter((node) => node.kind), skyline = this.find(".skyline");
    this.perColumn = Math.ceil(ops.length / COLUMNS) || 1;
    this.columns = Object.values(Object.groupBy(ops, (node) => Math.floor(node.index / this.perColumn))).map((nodes) => ({
      nodes,
      heaviest: nodes.reduce((a, b) => (b.share > a.share ? b : a)),
      share: nodes.reduce((sum, node) => sum + node.share, 0),
    }));
    const most = Math.max(1e-9, ...this.columns.map((column) => column.share));
    this.window = skyline.appendChild(shape("rect", { class: "window", height: 100 }));
    skyline.setAttribute("viewBox", `0 0 ${this.columns.length} 100`);
    this.columns.forEach((column, x) => {
      const height = 8 + (92 * column.share) / most, colour = this.drawing.colour(column.heaviest.kind);
      column.bar = skyline.appendChild(shape("rect", { class: colour, x: x + 0.1, y: 100 - height, width: 0.8, height }));
      column.bar.appendChild(shape("title", {})).textContent = column.heaviest.name;
    });
    skyline.onclick = ({ clientX }) => {
      const { left, width } = skyline.getBoundingClientRect();
      const column = this.columns[Math.floor(((clientX - left) / width) * this.columns.length)];
      if (column) this.reveal(column.heaviest);
    };
  }

  search() {
    const words = this.input.value.toLowerCase().split(/\s+/).filter(Boolean);
    const text = (node) => (node.text ??= [node.name, node.op, node.kind, ...node.merged].join("\n").toLowerCase());
    this.matches = words.length ? this.nodes.filter((node) => words.every((word) => text(node).includes(word))) : null;
    this.find(".count").textContent = this.matches ? `${counted(this.matches.length, "node")} found` : "";
    const list = this.matches?.length ? [element("h4", "", "Found. Enter goes to the next."), ...this.links(this.matches)] : [];
    this.find(".matches").replaceChildren(...list);
    this.shade();
  }

  nextMatch(step) {
    if (!this.matches?.length) return;
    const current = this.matches.indexOf(this.selected), count = this.matches.length;
    const index = (Math.max(current, step > 0 ? -1 : 0) + step + count) % count;
    this.reveal(this.matches[index]);
    this.find(".count").textContent = `${index + 1} of ${count.toLocaleString("en")}`;
  }

  shade() {
    const found = new Set(this.matches), lacks = (nodes) => Boolean(this.matches) && !nodes.some((node) => found.has(node));
    this.visible().forEach((item) => item.box.classList.toggle("faint", lacks(item.leaves)));
    this.columns.forEach((column) => column.bar.classList.toggle("faint", lacks(column.nodes)));
  }

  scale(factor) {
    this.canvas.firstChild.style.zoom = this.zoom = Math.min(2, Math.max(0.2, this.zoom * factor));
    this.select(this.selected, true);
  }

  onKey(event) {
    const item = this.selected, items = this.visible(), at = items.indexOf(item);
    const toggle = () => item.children && this.setOpen(item, !item.isOpen);
    const action = {
      ArrowDown: () => this.select(items[at + 1]),
      ArrowUp: () => this.select(items[at - 1]),
      ArrowRight: () => (item.isOpen ? this.select(item.children[0]) : toggle()),
      ArrowLeft: () => (item.isOpen ? toggle() : this.select(item.parent.parent && item.parent)),
      Home: () => this.select(items[0]),
      End: () => this.select(items.at(-1)),
      Enter: toggle,
      " ": toggle,
      "+": () => this.scale(1.25),
      "-": () => this.scale(0.8),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  listen() {
    const article = this.section.closest("article");
    this.canvas.onkeydown = (event) => this.onKey(event);
    this.canvas.onclick = ({ target }) => {
      const item = this.drawing.itemOf.get(target.closest(".head")?.parentNode);
      item?.children ? this.setOpen(item, !item.isOpen) : this.select(item);
    };
    this.input.oninput = () => this.search();
    this.input.onkeydown = (event) => {
      if (event.key === "Enter") this.nextMatch(event.shiftKey ? -1 : 1);
      if (event.key === "ArrowDown") this.canvas.focus();
    };
    this.find(".reset").onclick = () => this.reset();
    this.section.querySelectorAll("[data-zoom]").forEach((each) => (each.onclick = () => this.scale(each.dataset.zoom)));
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || article.hidden || event.target === this.input) return;
      event.preventDefault();
      this.section.scrollIntoView();
      this.input.select();
    });
    const named = new Map(this.nodes.flatMap((node) => node.merged.map((name) => [name, node])));
    this.nodes.toReversed().forEach((node) => named.set(node.name, node));
    for (const link of article.querySelectorAll(".node[title]")) {
      if (named.has(link.title)) this.lead(link, named.get(link.title));
    }
  }
}

document.querySelectorAll("script[data-key]").forEach(async (stored) => {
  const bytes = Uint8Array.from(atob(stored.textContent), (letter) => letter.charCodeAt(0));
  const details = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  new Explorer(stored.parentNode.querySelector(".explorer"), details);
});
