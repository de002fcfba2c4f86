// On a phone, a tap or Enter enlarges a plot around that place, and another fits it again.

for (const plot of document.querySelectorAll(".plot")) {
  const toggle = (x) => {
    const share = x / plot.clientWidth;
    plot.classList.toggle("enlarged");
    plot.scrollLeft = share * plot.scrollWidth - x;
  };
  plot.addEventListener("click", (event) => toggle(event.clientX - plot.getBoundingClientRect().left));
  plot.addEventListener("keydown", (event) => event.key === "Enter" && toggle(0));
}

