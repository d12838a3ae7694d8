// The table of rows. Only a page of them is in the document at a time, and texts are laid out when a row opens.
for (const section of document.querySelectorAll(".run-rows")) {
  const PAGE = 200;
  const $ = (selector) => section.querySelector(selector);
  const { names, rows, scored } = JSON.parse($("script").textContent);
  const collator = new Intl.Collator(undefined, { numeric: true });
  const figure = new Intl.NumberFormat("en", { maximumFractionDigits: 4 });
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

  const texts = (row) => {
    const world = (text, at) =>
      element(
        "article",
        { className: `world ${at ? "second" : "first"}` },
        element("header", {}, element("h3", { className: "role" }, names[at])),
        element("div", { className: "line", dir: "auto" }, ...marked(text ?? "(this run lacks the row)", row.marks[at])),
      );
    const prompt = element("dl", { className: "prompt" }, element("dd", { dir: "auto" }, row.prompt));
    const cell = element("td", { colSpan: 4 + scored }, prompt, element("div", { className: "worlds" }, ...row.texts.map(world)));
    return element("tr", { className: "opened" }, cell);
  };

  const line = (row) => {
    const opener = element("button", { ariaExpanded: "false" }, `${row.id}/${row.sample}`);
    const scores = row.scores.map((score) => (score === null ? "–" : figure.format(score))).join(" → ");
    const made = element(
      "tr",
      { className: "row" },
      element("th", { scope: "row" }, opener),
      element("td", { className: "asked", dir: "auto" }, element("div", {}, row.prompt.slice(0, 400))),
      ...(scored ? [element("td", { className: row.change ? "changed" : "" }, scores)] : []),
      element("td", {}, row.distance && row.distance < 0.005 ? "<0.01" : row.distance.toFixed(2)),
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

  const showMore = () => {
    const shown = section.querySelectorAll("tr.row").length;
    $("tbody").append(...matching.slice(shown, shown + PAGE).map(line));
    const now = Math.min(shown + PAGE, matching.length);
    $(".more").hidden = now === matching.length;
    const counts = [now, matching.length].map(figure.format);
    $("[role=status]").textContent = `Showing ${counts[0]} of ${counts[1]} ${matching.length < rows.length ? "matching " : ""}rows`;
  };

  const refresh = () => {
    const words = $("[type=search]").value.toLowerCase().split(/\s+/).filter(Boolean);
    const holds = (row, word) => (row.lower ??= [`${row.id}/${row.sample}`, row.prompt, ...row.texts].join("\n").toLowerCase()).includes(word);
    matching = rows.filter((row) => (!$("[type=checkbox]").checked || row.change) && words.every((word) => holds(row, word)));
    $("tbody").replaceChildren();
    showMore();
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
  $(".more").onclick = showMore;
  refresh();
}
