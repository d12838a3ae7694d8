// The table of rows. Only a page of them is in the document at a time, and texts are laid out when a row opens.
for (const section of document.querySelectorAll(".run-rows")) {
  const PAGE = 200;
  const MOST_PRINTED = 2000;
  const $ = (selector) => section.querySelector(selector);
  const { names, rows, scored } = JSON.parse($("script").textContent);
  const collator = new Intl.Collator(undefined, { numeric: true });
  const figure = new Intl.NumberFormat("en", { maximumFractionDigits: 4 });
  const percentage = new Intl.NumberFormat("en", { style: "percent" });
  let matching = rows;

  const element = (tag, properties, ...children) => {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  };

  // Marks count code points, as Python does.
  const marked = (text, marks) => {
    const points = [...text];
    const piece = (start, stop) => points.slice(start, stop).join("");
    const pieces = marks.flatMap(([start, stop], at) => [
      piece(marks[at - 1]?.[1] ?? 0, start),
      element("mark", { className: "differs" }, piece(start, stop)),
    ]);
    return [...pieces, piece(marks.at(-1)?.[1] ?? 0)];
  };

  const promptOf = (parts) => {
    const entries = parts.flatMap(([name, text]) => [element("dt", {}, name), element("dd", { dir: "auto" }, text)]);
    return element("dl", { className: "prompt" }, ...entries);
  };

  // An edit reads “old” → “new”. Each side keeps its own direction, so that the arrow keeps ours.
  const editOf = (edit) => {
    const [old, replacement] = edit.split(/(?<=”) → (?=“)/).map((side) => element("bdi", {}, side));
    return element("p", { className: "note" }, "Edit: ", old, " → ", replacement);
  };

  const texts = (row) => {
    const worlds = row.texts.map((text, at) => {
      const header = element("header", {}, element("h3", { className: "role" }, names[at]));
      if (row.edits[at]) header.append(editOf(row.edits[at]));
      if (row.prompts && text !== null) header.append(promptOf(row.prompts[at]));
      const body = element("div", { className: "line", dir: "auto" }, ...marked(text ?? "(this run lacks the row)", row.marks[at]));
      return element("article", { className: `world ${at ? "second" : "first"}` }, header, body);
    });
    const cell = element("td", { colSpan: scored ? 5 : 4 }, element("div", { className: "worlds" }, ...worlds));
    if (!row.prompts) cell.prepend(promptOf([["Prompt", row.prompt]]));
    return element("tr", { className: "opened" }, cell);
  };

  const line = (row) => {
    const opener = element("button", { ariaExpanded: "false" }, element("bdi", {}, row.id), `/${row.sample}`);
    const scores = row.scores.map((score) => (score === null ? "–" : figure.format(score))).join(" → ");
    const made = element(
      "tr",
      { className: "row" },
      element("th", { scope: "row" }, opener),
      element("td", { className: "asked", dir: "auto" }, element("div", {}, row.prompt)),
      ...(scored ? [element("td", { className: row.change ? "moved" : "" }, scores)] : []),
      element("td", {}, row.distance && row.distance < 0.005 ? "<1%" : percentage.format(row.distance)),
      element("td", {}, row.divergence === null ? "none" : figure.format(row.divergence)),
    );
    made.onclick = (event) => {
      if (event.detail > 1) return; // a double click opens it once
      const opens = opener.ariaExpanded === "false";
      opener.ariaExpanded = String(opens);
      if (opens) made.after(texts(row));
      else made.nextSibling.remove();
    };
    return made;
  };

  // It names the filters, since a printed page does not show their fields.
  const status = (shown) => {
    const search = $("[type=search]").value.trim();
    const filters = [];
    if (search) filters.push(`that hold “${search}”`);
    if ($("[type=checkbox]").checked) filters.push("whose score changed");
    const counts = `Showing ${figure.format(shown)} of ${figure.format(matching.length)} rows`;
    const sentence = filters.length ? `${counts} ${filters.join(" and ")}, out of ${figure.format(rows.length)} in all.` : `${counts}.`;
    return shown < matching.length ? `${sentence} The other ${figure.format(matching.length - shown)} are not shown.` : sentence;
  };

  const shownRows = () => section.querySelectorAll("tr.row").length;

  const showUpTo = (count) => {
    $("tbody").append(...matching.slice(shownRows(), count).map(line));
    $(".more").hidden = shownRows() === matching.length;
    $("[role=status]").textContent = status(shownRows());
  };

  const refresh = () => {
    const words = $("[type=search]").value.toLowerCase().split(/\s+/).filter(Boolean);
    const holds = (row, word) => (row.lower ??= [`${row.id}/${row.sample}`, row.prompt, row.prompts, ...row.texts].join("\n").toLowerCase()).includes(word);
    matching = rows.filter((row) => (!$("[type=checkbox]").checked || row.change) && words.every((word) => holds(row, word)));
    $("tbody").replaceChildren();
    showUpTo(PAGE);
  };

  for (const head of section.querySelectorAll("[data-by]")) {
    head.onclick = () => {
      const by = head.dataset.by;
      const rises = head.ariaSort ? head.ariaSort === "descending" : !["change", "distance"].includes(by);
      const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a ?? 1e15) - (b ?? 1e15));
      rows.sort((a, b) => (rises ? 1 : -1) * compare(a[by], b[by]) || (by === "id" ? a.sample - b.sample : 0));
      section.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
      head.ariaSort = rises ? "ascending" : "descending";
      refresh();
    };
  }
  $(".filters").oninput = refresh;
  $(".more").onclick = () => showUpTo(shownRows() + PAGE);
  addEventListener("beforeprint", () => showUpTo(MOST_PRINTED));
  refresh();
}
