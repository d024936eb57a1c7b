// The page reads well without this: it only adds the theme, folding, copying and the chart's captions.
"use strict";

document.getElementById("theme").onclick = () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};

document.getElementById("machine")?.addEventListener("change", ({ target }) => {
  document.querySelectorAll("article").forEach((each, index) => (each.hidden = index !== target.selectedIndex));
});

for (const table of document.querySelectorAll("[data-shown]")) {
  const rows = [...table.tBodies[0].rows], button = document.createElement("button");
  const fold = (isFolded) => {
    rows.slice(table.dataset.shown).forEach((row) => (row.hidden = isFolded));
    button.textContent = isFolded ? `Show all ${rows.length}` : "Show fewer";
    button.ariaExpanded = !isFolded;
    button.onclick = () => fold(!isFolded);
  };
  button.className = "more";
  table.after(button);
  fold(true);
}

for (const figure of document.querySelectorAll("figure")) {
  const marks = [...figure.querySelectorAll(".mark")].sort((a, b) => a.dataset.x - b.dataset.x);
  figure.firstElementChild.scrollLeft = figure.querySelector(".plan")?.dataset.x / 2; // On a narrow screen.
  marks.forEach((mark, index) => {
    mark.onpointerenter = mark.onfocus = () => (figure.querySelector("figcaption").textContent = mark.textContent);
    mark.onkeydown = ({ key }) => marks[index + { ArrowLeft: -1, ArrowRight: 1 }[key]]?.focus();
  });
}

for (const button of document.querySelectorAll(".copy")) {
  button.onclick = async () => {
    getSelection().selectAllChildren(button.nextSibling);
    await navigator.clipboard.writeText(button.nextSibling.textContent);
    button.textContent = "Copied";
  };
}

// Only a name that needs no quoting in Python or a shell.
const folder = location.protocol === "file:" && location.pathname.match(/\/(\w[\w.-]*)\/report\.html$/);
if (folder) document.querySelectorAll(".folder").forEach((each) => (each.textContent = folder[1]));
