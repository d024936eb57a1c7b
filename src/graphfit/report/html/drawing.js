// Nested boxes and arrows. Each open group is laid out by itself, so the cost follows what is open, not the model.
"use strict";

const HEAD = 46, MARGIN = 14, TIP = 5;

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children); // A string is added as text, never as markup.
  return made;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const breakable = (name) => name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]);
const percent = (share) => (share < 0.001 ? "< 0.1%" : `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** The nodes of report/details.py, and the groups of its outline. Both are items: they have `leaves`. */
function readItems(details) {
  const nodes = details.nodes.map(([name, op, kind, stage, share, sources, result, merged, refusals], index) => (
    { index, name, op, kind, stage, share, sources, result, merged, refusals, readers: [] }
  ));
  for (const node of nodes) {
    node.leaves = [node];
    node.sources = node.sources.map((index) => nodes[index]);
    node.sources.forEach((source) => source.readers.push(node));
  }
  const read = (child) => {
    if (typeof child === "number") return nodes[child];
    const group = { name: child.name, children: child.children.map(read) };
    group.children.forEach((each) => (each.parent = group));
    group.leaves = group.children.flatMap((each) => each.leaves);
    group.share = group.leaves.reduce((sum, node) => sum + node.share, 0);
    return group;
  };
  return { nodes, root: read(details.outline) };
}

/** By kind: how many of an item's nodes have it, and their share. */
function mixOf(item) {
  const kinds = Map.groupBy(item.leaves.filter((node) => node.kind), (node) => node.kind);
  return [...kinds].map(([kind, own]) => ({ kind, count: own.length, share: own.reduce((sum, n) => sum + n.share, 0) }));
}

function arrow(points) {
  const [before, end] = points.slice(-2);
  const bends = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    return `Q${point.x} ${point.y} ${(point.x + next.x) / 2} ${(point.y + next.y) / 2}`;
  });
  const angle = (Math.atan2(end.y - before.y, end.x - before.x) * 180) / Math.PI;
  return [
    shape("path", { d: `M${points[0].x} ${points[0].y}${bends.join("")}L${end.x} ${end.y}` }),
    shape("path", { class: "tip", d: `M0 0l-${TIP + 2} -${TIP - 1.5}v${2 * TIP - 3}z`, transform: `translate(${end.x} ${end.y}) rotate(${angle})` }),
  ];
}

class Drawing {
  static boxes = 0;

  constructor(colours) {
    this.colours = colours;
    this.itemOf = new WeakMap();
  }

  colour(kind) {
    return `c${this.colours[kind]}`;
  }

  /** Until they are drawn again, an item's box and those around it are out of date. */
  forget(item) {
    for (let each = item; each; each = each.parent) each.box = null;
  }

  head(item) {
    const share = item.share >= 0.001 ? ` · ${percent(item.share)}` : "";
    if (!item.children) {
      const name = item.name.split(";")[0];
      if (!item.kind) return element("div", "head", element("b", "", name), element("span", "", item.result || item.op));
      const end = name.split("/").slice(-2).join("/");
      return element("div", `head ${this.colour(item.kind)}`, element("b", "", item.op + share), element("span", "", end));
    }
    const mix = mixOf(item), strip = element("div", "mix");
    for (const { kind, count, share } of mix) {
      strip.appendChild(element("i", this.colour(kind))).style.flex = item.share ? (1000 * share) / item.share : count;
    }
    const targets = [...new Set(mix.map(({ kind }) => kind.split(" ")[0]))].join(", ");
    const facts = counted(item.leaves.length, "node") + share + (targets && item.name.startsWith("Stage ") ? ` · ${targets}` : "");
    return element("div", "head", element("b", "", item.name), element("span", "", facts), strip);
  }

  box(item) {
    if (item.box) return item.box;
    const head = this.head(item), box = element("div", `box ${item.children ? "" : item.kind ? "op" : "port"}`, head);
    const letters = Math.max(1.25 * head.children[0].textContent.length + 2, head.children[1].textContent.length);
    item.width = Math.min(340, Math.max(item.children ? 220 : 160, 30 + 6.7 * letters));
    item.height = HEAD + 2;
    if (item.isOpen) {
      const { level, width, height } = this.level(item);
      box.append(level);
      item.width = Math.max(item.width, width + 2);
      item.height += height;
    }
    head.title = item.name;
    Object.assign(box, { id: `box-${Drawing.boxes++}`, role: "treeitem", ariaLabel: `${item.name}, ${head.children[1].textContent}` });
    if (item.children) box.ariaExpanded = Boolean(item.isOpen);
    this.itemOf.set(box, item);
    return (item.box = box);
  }

  /** A group's children, with an arrow wherever a node in one reads a node in another. */
  level(group) {
    const graph = new dagre.graphlib.Graph(), place = new Map();
    graph.setGraph({ ranksep: 26, nodesep: 22, edgesep: 10, marginx: MARGIN, marginy: MARGIN });
    const boxes = group.children.map((child, index) => {
      const box = this.box(child);
      graph.setNode(String(index), { width: child.width, height: child.height });
      child.leaves.forEach((node) => place.set(node, String(index)));
      return box;
    });
    for (const [node, index] of place) {
      for (const source of node.sources) {
        if (place.has(source) && place.get(source) !== index) graph.setEdge(place.get(source), index, {});
      }
    }
    dagre.layout(graph);
    const { width, height } = graph.graph(), arrows = shape("svg", { width, height });
    arrows.append(...graph.edges().flatMap((edge) => arrow(graph.edge(edge).points)));
    boxes.forEach((box, index) => {
      const at = graph.node(String(index));
      box.style.cssText = `left:${at.x - at.width / 2}px;top:${at.y - at.height / 2}px;width:${at.width}px;height:${at.height}px`;
    });
    const level = element("div", "level", arrows, ...boxes);
    level.role = "group";
    level.style.cssText = `width:${width}px;height:${height}px`;
    return { level, width, height };
  }
}
