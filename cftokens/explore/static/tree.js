// The tree of branches: one tab stop, walked with the arrow keys.

import { $, element } from "./dom.js";

const tree = $("#tree");

// Each quotation keeps its own direction, or an arrow between two right-to-left ones would point backwards.
function isolated(change) {
  const pieces = change.split(/(?<=“)(.*?)(?=”(?:[ ;]|$))/s);
  return pieces.map((piece, at) => (at % 2 ? element("bdi", {}, piece) : piece));
}

function link({ id, parent, label, excerpt, interrupted, orphan }) {
  const name = parent ? element("span", {}, ...isolated(label)) : element("span", { dir: "auto" }, label);
  if (interrupted) name.append(" ", element("span", { className: "tag" }, "cancelled"));
  const made = element("a", { href: `#${id}`, title: label, tabIndex: -1 }, name);
  if (orphan) {
    // What was changed says little without the parent, so the prompt and the text stand beside it.
    made.prepend(element("span", { dir: "auto" }, orphan.prompt));
    name.className = "quiet";
    name.prepend("Its parent was deleted. Change: ");
  }
  made.append(element("span", { className: "note", dir: "auto" }, orphan?.excerpt ?? excerpt));
  return made;
}

// Parents come before their children. The newest tree goes on top, and a branch without its parent is a root.
export function drawTree(branches, selected) {
  const hadFocus = tree.contains(document.activeElement);
  const childrenOf = new Map();
  tree.replaceChildren();
  for (const branch of branches) {
    const children = element("ul", {});
    const item = element("li", {}, link(branch), children);
    if (childrenOf.has(branch.parent)) childrenOf.get(branch.parent).append(item);
    else tree.prepend(item);
    childrenOf.set(branch.id, children);
  }
  const current = childrenOf.get(selected)?.previousSibling;
  current?.setAttribute("aria-current", "page");
  (current ?? tree.querySelector("a"))?.setAttribute("tabindex", "0");
  current?.scrollIntoView({ block: "nearest" });
  if (hadFocus) current?.focus();
}

tree.addEventListener("keydown", (event) => {
  const links = [...tree.querySelectorAll("a")];
  const at = links.indexOf(event.target);
  const destinations = {
    ArrowUp: links[at - 1],
    ArrowDown: links[at + 1],
    ArrowLeft: event.target.closest("ul").closest("li")?.firstChild,
    ArrowRight: event.target.nextSibling?.querySelector("a"),
    Home: links[0],
    End: links.at(-1),
  };
  if (!(event.key in destinations) || event.altKey || event.metaKey) return;
  event.preventDefault();
  destinations[event.key]?.focus();
});
