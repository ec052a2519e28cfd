// Puts a sign above each table, equation and block of code for as long as it is too wide.
document$.subscribe(() => {
  for (const box of document.querySelectorAll(".md-typeset__scrollwrap, .equation, pre > code")) {
    if (!box.closest("article.md-content__inner") || box.matches("span")) continue;
    const sign = Object.assign(document.createElement("div"), {
      className: "scrolls", textContent: "scrolls sideways →", hidden: true,
    });
    (box.closest(".highlight") ?? box).before(sign);
    const update = () => {
      sign.hidden = box.scrollWidth <= box.clientWidth + 1;
      box.classList.toggle("fades", box.scrollLeft + box.clientWidth + 1 < box.scrollWidth);
    };
    new ResizeObserver(update).observe(box);
    box.addEventListener("scroll", update, {passive: true});
  }
});
