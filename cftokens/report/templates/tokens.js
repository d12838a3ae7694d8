// Shows a token's details on hover or focus, and moves between tokens by keyboard. Each text is one tab stop.
// A notebook runs this once for every view, so it declares nothing outside this function.
(() => {
  function enliven(root) {
    const tip = Object.assign(document.createElement("div"), { className: "tip", popover: "manual", role: "tooltip" });
    const hide = () => tip.togglePopover(false);
    const follow = () => {
      const token = root.querySelector(".tok:focus-visible") ?? root.querySelector(".tok:hover");
      if (token) show(tip, token);
      else hide();
    };
    const onToken = (type, handle) =>
      root.addEventListener(type, (event) => event.target.matches(".tok") && handle(event.target, event));

    root.classList.add("lively");
    root.append(tip);
    onToken("pointerover", (token) => show(tip, token));
    onToken("pointerout", (_, event) => event.pointerType === "touch" || hide());
    root.addEventListener("pointerdown", (event) => event.target.matches(".tok") || hide());
    onToken("focusout", (_, event) => event.relatedTarget?.matches(".tok") || hide());
    onToken("focusin", (token) => {
      makeTabStop(token);
      if (token.matches(":focus-visible")) follow();
    });
    onToken("keydown", (token, event) => (event.key === "Escape" ? hide() : move(token, event)));
    addEventListener("scroll", () => tip.isConnected && follow(), { capture: true, passive: true });
  }

  function show(tip, token) {
    if (token.title) {
      // The title serves where scripts do not run. Here it would be a second tooltip.
      token.ariaDescription = token.title;
      token.removeAttribute("title");
    }
    tip.textContent = token.ariaDescription;
    tip.togglePopover(true);
    const box = token.getBoundingClientRect();
    const fitsBelow = box.bottom + tip.offsetHeight + 16 < innerHeight;
    tip.style.top = `${fitsBelow ? box.bottom + 8 : box.top - tip.offsetHeight - 8}px`;
    tip.style.left = "0";
    tip.style.left = `${Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 24))}px`;
  }

  function makeTabStop(token) {
    token.closest(".text").querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
    token.tabIndex = 0;
  }

  function move(token, event) {
    const text = token.closest(".text");
    const tokens = [...text.querySelectorAll(".tok")].filter((one) => one.checkVisibility());
    const at = tokens.indexOf(token);
    const rightward = getComputedStyle(text).direction === "rtl" ? -1 : 1;
    const destination = {
      ArrowLeft: () => tokens[at - rightward],
      ArrowRight: () => tokens[at + rightward],
      ArrowUp: () => onNextLine(token, tokens.slice(0, at).reverse()),
      ArrowDown: () => onNextLine(token, tokens.slice(at + 1)),
      Home: () => tokens[0],
      End: () => tokens.at(-1),
      d: () => text.querySelector(".tok.fork"),
    }[event.key];
    if (!destination || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    destination()?.focus();
  }

  // Of the first other line that `tokens` reach, the token most nearly above or below `token`.
  function onNextLine(token, tokens) {
    const box = (element) => [...element.getClientRects()].findLast((part) => part.width) ?? new DOMRect();
    const level = (a, b) => Math.abs(box(a).top - box(b).top) < box(token).height / 2;
    const distance = (other) => Math.abs(box(other).left - box(token).left);
    const first = tokens.find((other) => !level(other, token));
    return first && tokens.filter((other) => level(other, first)).sort((a, b) => distance(a) - distance(b))[0];
  }

  document.querySelectorAll(".cftokens:not(.lively)").forEach(enliven);
})();
